use std::time::Duration;

use crate::{Error, ErrorKind, Result};

/// Gives a call to `peer`, such as "the database", this long. After that it fails as
/// [`Unavailable`](ErrorKind::Unavailable).
pub async fn within<T>(limit: Duration, peer: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Error::new(ErrorKind::Unavailable, format!("{peer} did not answer within {limit:?}"));
    tokio::time::timeout(limit, call).await.map_err(silent)?
}
