//! A queue's name or URL.

/// A name has no slash, so this is the last part of a URL.
pub(crate) fn name(queue: &str) -> &str {
    queue.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

pub(crate) fn is_url(queue: &str) -> bool {
    queue.starts_with("https://") || queue.starts_with("http://")
}

/// The region that a URL of AWS names. Requests go to the client's endpoint, and never to the URL's host.
pub(crate) fn region(queue: &str) -> Option<&str> {
    let host = queue.strip_prefix("https://")?.split('/').next()?;
    let domains = [".vpce.amazonaws.com", ".amazonaws.com", ".amazonaws.com.cn", ".api.aws"];
    let labels = domains.iter().find_map(|domain| host.strip_suffix(domain))?;
    match labels.rsplitn(3, '.').collect::<Vec<_>>()[..] {
        ["queue", region] | [region, "sqs" | "sqs-fips", ..] => Some(region),
        ["queue"] => Some("us-east-1"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_url_gives_its_queue_and_any_region() {
        for (host, region) in [
            ("sqs.eu-west-1.amazonaws.com", Some("eu-west-1")),
            ("sqs.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
            ("vpce-1.sqs.eu-west-1.vpce.amazonaws.com", Some("eu-west-1")),
            ("eu-west-1.queue.amazonaws.com", Some("eu-west-1")),
            ("sqs.eu-west-1.example.com", None),
        ] {
            let url = format!("https://{host}/123456789012/orders.fifo");
            assert_eq!((super::name(&url), super::region(&url)), ("orders.fifo", region));
        }
    }
}
