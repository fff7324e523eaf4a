//! A slow or odd row, topic, link or log costs only itself.

use std::process::Stdio;

use txoutbox::Message;

use crate::support::{
    Db, Endpoint, SECOND, address_of, assert_complete_and_ordered, begin, commit, eventually, outbox,
    slow_link, texts, with_address,
};

async fn a_backlog_passes_a_link_that_is_too_slow_for_a_whole_read(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    db.enqueue((0..200).map(|_| Message::new("t", vec![b'x'; 20_000]))).await;
    let url = with_address(&db.url, slow_link(address_of(&db.url), 200_000).await);
    let _relay = db.spawn(&format!("relay --publish {} --database {url}", endpoint.url));
    endpoint.receives(200).await;
}

async fn work_is_made_small_enough_for_the_statement_timeout(db: Db) {
    let db = db.migrated().await;
    let (role, url) = db.role().await;
    db.fill("t", 0..3000, 1000).await;
    // A busy server: a write takes 100 ms for every 50 rows.
    db.sql(&format!(
        "ALTER ROLE {role} SET statement_timeout = 100;
         CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.02); RETURN NEW; END';
         CREATE TRIGGER slowly BEFORE UPDATE ON outbox FOR EACH ROW WHEN (NEW.id % 10 = 0) EXECUTE FUNCTION slowly()"
    ))
    .await;
    assert!(db.relayed(&format!("--database {url}")).await.len() >= 3000);
}

async fn two_connections_are_enough(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let (role, url) = db.role().await;
    db.fill("t", 0..2000, 50).await;
    let limit = [
        format!("ALTER ROLE {role} CONNECTION LIMIT 2"),
        format!("ALTER USER {role}@'127.0.0.1' WITH MAX_USER_CONNECTIONS 2"),
        String::new(),
    ];
    db.sql(&db.pick(limit)).await;
    db.run(&format!("relay --publish {} --database {url} --until-empty --listen 127.0.0.1:0", endpoint.url))
        .await
        .ok();
    assert_complete_and_ordered(&endpoint.events(), 2000, 50);
}

async fn a_locked_row_holds_up_only_its_key(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    endpoint.refuse("failing", 500);
    let delayed = Message::new("t", "cancelled").deliver_after(2 * SECOND);
    let ids = db.enqueue([Message::new("t", "failing").key("locked"), delayed]).await;
    with_pool!(db, |outbox, pool| {
        let mut other = begin(outbox, pool).await;
        sqlx::raw_sql("SELECT 1 FROM outbox WHERE id = 1 FOR UPDATE").execute(&mut *other).await.unwrap();
        assert!(outbox.cancel(&mut other, ids[1]).await.unwrap());
        let _relay = db.spawn(&format!("relay --publish {} --window 16", endpoint.url));
        db.fill("t", 0..200, 10).await;
        db.enqueue([Message::new("t", "past the delay").deliver_after(3 * SECOND)]).await;
        endpoint.receives(201).await;
        commit(outbox, pool, other).await;
        endpoint.answer(|_| 200);
        db.drained().await;
    });
    assert!(!texts(&endpoint.events()).contains(&"cancelled".to_owned()));
}

async fn headers_that_swell_a_million_times_die_alone(db: Db) {
    let db = db.migrated().await;
    db.sql(
        "INSERT INTO outbox (topic, headers) VALUES ('t', ('{\"a\": [' || repeat('1e131071,', 8300) || '1]}')::jsonb);
         SELECT outbox_enqueue('t', 'next')",
    )
    .await;
    assert_eq!((db.payloads("").await, db.status().await.backlog.dead), (vec!["next".into()], 1));
}

on!([postgres, mysql]: a_backlog_passes_a_link_that_is_too_slow_for_a_whole_read, two_connections_are_enough);
on!([postgres, mysql, mariadb]: a_locked_row_holds_up_only_its_key);
on!([postgres]: work_is_made_small_enough_for_the_statement_timeout, headers_that_swell_a_million_times_die_alone);

async fn topics_that_hang_leave_room_for_the_others(db: Db) {
    let db = db.migrated().await;
    let large = (0..4).map(|n| Message::new(format!("hangs{n}"), vec![7; 10 << 20])).collect();
    let many = (0..400).map(|n| Message::new(format!("hangs{}", n % 2), "")).collect();
    for (hanging, least) in [(large, 1), (many, 50)] as [(Vec<_>, _); 2] {
        let endpoint = Endpoint::start().await;
        let hung = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
        let counter = hung.clone();
        let order = std::sync::atomic::Ordering::SeqCst;
        endpoint.answer(move |event| {
            if event.topic() == "t" { 200 } else { (counter.fetch_add(1, order), Endpoint::HANG).1 }
        });
        db.sql("DELETE FROM outbox; DELETE FROM outbox_relays").await;
        db.enqueue(hanging).await;
        let _relay = db.spawn(&format!("relay --publish {} --publish-timeout 1h", endpoint.url));
        eventually("they hang", async || hung.load(order) >= least).await;
        db.fill("t", 0..20, 5).await;
        endpoint.receives(20).await;
    }
}

async fn a_full_stderr_costs_only_lines(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let (_unread, mut stderr) = std::io::pipe().unwrap();
    let mut relay = outbox(&format!("relay --publish {} --database {}", endpoint.url, db.url));
    let mut filler = stderr.try_clone().unwrap();
    std::io::Write::write_all(&mut stderr, &[b'\n'; 60_000]).unwrap();
    std::thread::spawn(move || std::io::Write::write_all(&mut filler, &[b'\n'; 1 << 20]));
    let mut relay = relay.stdout(Stdio::null()).stderr(stderr).spawn().unwrap();
    db.fill("t", 0..10, 2).await;
    endpoint.receives(10).await;
    assert!(
        std::process::Command::new("kill").arg(relay.id().unwrap().to_string()).status().unwrap().success()
    );
    eventually("it has ended well", async || {
        relay.try_wait().unwrap().is_some_and(|status| status.success())
    })
    .await;
}

async fn a_huge_row_is_declared_dead_without_being_loaded(db: Db) {
    db.run("migrate").await.ok();
    let huge = db.pick(["repeat(repeat('x', 1000), 200000)::bytea", "", "zeroblob(200000000)"]);
    db.sql(&format!("INSERT INTO outbox (topic, payload) VALUES ('t', {huge}), ('t', 'next')")).await;
    let relay = db.spawn("relay --publish stdout:");
    eventually("the next is sent", async || db.count("outbox WHERE published_at IS NOT NULL").await == 1)
        .await;
    db.backlog_becomes("it is dead", |backlog| backlog.dead == 1).await;
    assert!(relay.memory("VmHWM") < 100, "{} MiB", relay.memory("VmHWM"));
}

on!([sqlite]: topics_that_hang_leave_room_for_the_others, a_full_stderr_costs_only_lines);
on!([postgres, sqlite]: a_huge_row_is_declared_dead_without_being_loaded);
