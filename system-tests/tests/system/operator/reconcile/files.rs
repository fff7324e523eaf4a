//! Two teams, neither of which can reach the other's database.

use super::{CONSUMER, consume, deliver, ids, missing_ids, publish, relay, with_losses};
use crate::support::{Db, Kind, Output, accounts, assert_reconciled};

async fn reconcile_file(inbox: &Db, contents: &str, options: &str) -> Output {
    let file = inbox.file("ids.txt", contents);
    inbox.run(&format!("reconcile --consumer {CONSUMER} --ids {file} --until 0s --json {options}")).await
}

async fn a_file_goes_to_the_consumer_and_the_missing_come_back(db: Db) {
    let (writer, inbox) = (db.migrated().await, Db::new(Kind::Sqlite).await);
    let events = publish(&writer, "the orders", 5).await;
    publish(&writer, "invoices", 2).await;
    writer.fill("the orders", 5..6, 1).await;
    deliver(&inbox, &events[..3]).await;
    consume(&inbox).await;

    let exported = writer.run("export-ids --since 1h").await.ok();
    assert!(exported.ends_with("(7 rows)\n") && !exported.contains("k1"), "{exported}");
    assert!(writer.run("export-ids --topic invoices").await.ok().ends_with("(2 rows)\n"));
    let missing = inbox.file("missing.txt", "");
    let mailed = format!("\u{feff}{}", exported.replace('\n', "\r\n"));
    let result = with_losses(reconcile_file(&inbox, &mailed, &format!("--save-missing {missing}")).await);
    assert_eq!((accounts(&result), missing_ids(&result)), ([3, 0, 0, 0, 2], ids(&events[3..])));
    assert_eq!(result["not_covered"]["other_topics"], 2);

    assert_eq!(writer.run(&format!("replay --ids {missing} --dry-run")).await.ok(), "2 would be replayed\n");
    assert_eq!(writer.run(&format!("replay --ids {missing}")).await.ok(), "2 replayed\n");
    writer.run(&format!("replay --ids {missing}")).await.fails(1, "2 of the file's 2 ids");
    deliver(&inbox, &relay(&writer).await).await;
    assert_eq!(consume(&inbox).await.len(), 3);
    writer.run("discard --topic invoices --state all").await.ok();
    assert_reconciled(&writer, &inbox, CONSUMER, 6).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plain_list_is_read_as_a_shell_saves_it_and_a_damaged_one_is_refused() {
    let db = Db::new(Kind::Sqlite).await;
    let events = publish(&db, "orders", 2).await;
    let [got, lost] = [events[0].id(), events[1].id()];
    db.received(CONSUMER).mark(&[got]).await.unwrap();
    for list in [
        format!("{got}\n{lost}"),
        format!("       event_id\n--------------\n {got}\n {lost}\n(2 rows)\n\n"),
        format!("\u{feff}\"event_id\"\r\n\"{}\"\r\n\r\n\"{lost}\"\r\n", got.to_uppercase()),
        format!("+------+\n| event_id |\n+------+\n| {got} |\n| {lost} |\n+------+\n"),
    ] {
        let result = with_losses(reconcile_file(&db, &list, "").await);
        assert_eq!((accounts(&result), missing_ids(&result)), ([1, 0, 0, 0, 1], vec![lost]), "{list}");
    }

    let exported = db.run("export-ids").await.ok();
    let in_utf16 = String::from_iter(got.chars().flat_map(|letter| [letter, '\0']));
    let itself = format!("--save-missing {}", db.file("ids.txt", ""));
    for (list, options, cause) in [
        (exported.replace("(2 rows)", ""), "--topic orders", "cut short"),
        (format!("{got}\n(2 rows)"), "", "line 2: it counts 2 rows"),
        (format!("{got}\n{lost},private"), "", "line 2: this is no event id"),
        (in_utf16, "", "UTF-16"),
        (got.to_owned(), "--since 2h", "leave out --topic and --since"),
        (got.to_owned(), "--repair", "outbox replay --ids"),
        (got.to_owned(), &itself, "would overwrite"),
    ] {
        assert!(!reconcile_file(&db, &list, options).await.fails(2, cause).stderr.contains("private"));
    }
    db.run("replay --ids ids.txt --topic orders").await.fails(2, "cannot be used with");
    db.run("replay").await.fails(2, "--all");
}

on!([postgres, mysql, sqlite]: a_file_goes_to_the_consumer_and_the_missing_come_back);
