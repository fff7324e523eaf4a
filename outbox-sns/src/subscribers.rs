//! SNS acknowledges a message that has no subscriber, and drops it. So a topic is looked at first.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_sns::Client;
use parking_lot::Mutex;
use tokio::time::Instant;
use txoutbox_aws::request_error;
use txoutbox_core::{PublishError, tracing};

const KNOWN_TOPICS: usize = 10_000;
/// SNS allows an account few of these requests.
const SUCCESS_LASTS: Duration = Duration::from_secs(60);
const FAILURE_LASTS: Duration = Duration::from_secs(1);
const DENIAL_LASTS: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Subscribers(Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<CachedCheck>>>>>);

struct CachedCheck {
    outcome: Result<(), PublishError>,
    until: Instant,
}

impl Subscribers {
    /// Fails if the topic has no confirmed subscription.
    pub(crate) async fn check(&self, client: &Client, arn: &str) -> Result<(), PublishError> {
        let slot = {
            let mut topics = self.0.lock();
            if topics.len() >= KNOWN_TOPICS {
                topics.clear();
            }
            Arc::clone(topics.entry(arn.to_owned()).or_default())
        };
        let mut verdict = slot.lock().await;
        match verdict.as_ref().filter(|verdict| Instant::now() < verdict.until) {
            Some(verdict) => verdict.outcome.clone(),
            None => verdict.insert(ask(client, arn).await).outcome.clone(),
        }
    }
}

async fn ask(client: &Client, arn: &str) -> CachedCheck {
    let verdict = |outcome, lasts| CachedCheck { outcome, until: Instant::now() + lasts };
    let mut pages = client.list_subscriptions_by_topic().topic_arn(arn).into_paginator().items().send();
    loop {
        match pages.try_next().await {
            // A subscription that awaits confirmation has a word in place of its ARN.
            Ok(Some(one)) if one.subscription_arn().is_some_and(|arn| arn.starts_with("arn:")) => {
                return verdict(Ok(()), SUCCESS_LASTS);
            }
            Ok(Some(_)) => {}
            Ok(None) => {
                let refusal = PublishError::failed(format!(
                    "{arn} has no confirmed subscription, so SNS would drop the message; subscribe, or accept that \
                     with accept_loss() or the command's ?accept_loss=true"
                ));
                return verdict(Err(refusal), FAILURE_LASTS);
            }
            Err(error)
                if error.as_service_error().is_some_and(|error| error.is_authorization_error_exception()) =>
            {
                tracing::warn!(
                    arn,
                    "cannot tell whether the topic has a subscriber; allow sns:ListSubscriptionsByTopic"
                );
                return verdict(Ok(()), DENIAL_LASTS);
            }
            Err(error) => return verdict(Err(request_error("SNS", error)), FAILURE_LASTS),
        }
    }
}
