use std::sync::Arc;

use txoutbox_core::futures::FutureExt;
use txoutbox_core::futures::future::BoxFuture;

use super::server::Server;

/// Where to connect now.
pub(crate) struct Route {
    pub server: Arc<Server>,
    /// Resolves when another server has taken its place.
    pub replaced: BoxFuture<'static, ()>,
}

impl From<&Arc<Server>> for Route {
    fn from(server: &Arc<Server>) -> Self {
        Self { server: Arc::clone(server), replaced: std::future::pending().boxed() }
    }
}
