//! Drains a backlog with the peer whose feature is on, and prints the seconds that it took.
//!
//! Arguments: an empty database's URL, the folder that holds the peers' sources, the number of rows,
//! and the milliseconds that an acknowledgement takes. With `sustained` for the last two, obix runs under the
//! sustained load until it is killed.

#[cfg(feature = "obix")]
mod keyed;
#[cfg_attr(feature = "obix", path = "obix.rs")]
#[cfg_attr(feature = "oxide", path = "oxide.rs")]
mod peer;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sqlx::PgPool;

const PAYLOAD: &str = "to_jsonb(rpad(lpad(n::text, 10, '0'), 254, 'x'))";

async fn acknowledge(after: Duration) {
    if !after.is_zero() {
        tokio::time::sleep(after).await;
    }
}

async fn load(pool: &PgPool, migrations: &str, insert: &str) -> Result<()> {
    let mut files: Vec<_> =
        std::fs::read_dir(migrations)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    files.sort();
    for file in files {
        sqlx::raw_sql(&std::fs::read_to_string(file)?).execute(pool).await?;
    }
    for sql in [insert, "VACUUM ANALYZE"] {
        sqlx::raw_sql(sql).execute(pool).await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let argument = |position| std::env::args().nth(position).context("an argument is missing");
    let pool = sqlx::postgres::PgPoolOptions::new().max_connections(140).test_before_acquire(false).connect(&argument(1)?).await?;
    #[cfg(feature = "obix")]
    if argument(3)? == "sustained" {
        load(&pool, &format!("{}/{}/migrations", argument(2)?, peer::PACKAGE), "SELECT").await?;
        return keyed::sustain(pool).await;
    }
    let sources = argument(2)?;
    let rows = argument(3)?.parse()?;
    let delay = Duration::from_millis(argument(4)?.parse()?);
    let insert = format!("INSERT INTO {} {PAYLOAD} FROM generate_series(0, {rows} - 1) n", peer::INSERT_INTO);
    load(&pool, &format!("{sources}/{}/migrations", peer::PACKAGE), &insert).await?;
    let began = Instant::now();
    peer::drain(pool, rows, delay).await?;
    println!("{}", began.elapsed().as_secs_f64());
    std::process::exit(0)
}
