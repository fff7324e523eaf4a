//! The dashboard, over HTTP and in Chromium, and the audit trail.

mod access;
mod amending;
mod audit;
mod browser;
mod confirming;
mod incidents;
mod privacy;
mod truth;

use crate::support::{Db, http_client};

async fn get(url: &str, token: &str) -> String {
    http_client().get(url).bearer_auth(token).send().await.unwrap().text().await.unwrap()
}

fn post(url: &str, form: &str) -> reqwest::RequestBuilder {
    http_client().post(url).header("content-type", "application/x-www-form-urlencoded").body(form.to_owned())
}

/// What `outbox audit` prints with these options, the oldest first.
async fn record(db: &Db, options: &str) -> Vec<String> {
    let records = db.run(&format!("audit --json {options}")).await.json();
    let line = |record: &serde_json::Value| {
        let [user, via, action] = ["user", "via", "action"].map(|name| record[name].as_str().unwrap());
        let reason = record["reason"].as_str().map(|reason| format!(" ({reason})"));
        format!("{user} by {via}: {action} {}{}", record["count"], reason.unwrap_or_default())
    };
    records.as_array().unwrap().iter().rev().map(line).collect()
}
