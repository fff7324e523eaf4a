//! Gives an assumed role one session name.
//!
//! Left to itself, the SDK names each session by the time. The name is part of the principal, and MSK closes a
//! connection that authenticates again as another principal.

use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::{StaticConfiguration, WebIdentityTokenCredentialsProvider};
use aws_config::{SdkConfig, profile};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};

const SESSION_NAME: &str = "txoutbox";

/// The usual files, and a session name for the selected profile if that has a role and no name.
pub(crate) async fn profile_files() -> EnvConfigFiles {
    let usual = EnvConfigFiles::default();
    // The SDK reports a file that it cannot read when it needs it.
    let Ok(profiles) = profile::load(&Default::default(), &Default::default(), &usual, None).await else {
        return usual;
    };
    if profiles.get("role_arn").is_none() || profiles.get("role_session_name").is_some() {
        return usual;
    }
    let addition = format!("[{}]\nrole_session_name = {SESSION_NAME}\n", profiles.selected_profile());
    EnvConfigFiles::builder()
        .include_default_config_file(true)
        .include_default_credentials_file(true)
        .with_contents(EnvConfigFileKind::Credentials, addition)
        .build()
}

/// The SDK's chain as far as the web identity, if the variables give one with no session name, as on EKS.
pub(crate) fn web_identity(config: &SdkConfig, files: EnvConfigFiles) -> Option<CredentialsProviderChain> {
    if std::env::var_os("AWS_ROLE_SESSION_NAME").is_some() {
        return None;
    }
    let role = StaticConfiguration {
        web_identity_token_file: std::env::var_os("AWS_WEB_IDENTITY_TOKEN_FILE")?.into(),
        role_arn: std::env::var("AWS_ROLE_ARN").ok()?,
        session_name: SESSION_NAME.to_owned(),
    };
    let settings = ProviderConfig::without_region()
        .with_region(config.region().cloned())
        .with_use_fips(config.use_fips())
        .with_use_dual_stack(config.use_dual_stack())
        .with_http_client(crate::http_client());
    let profile = ProfileFileCredentialsProvider::builder().configure(&settings).profile_files(files);
    let web_identity = WebIdentityTokenCredentialsProvider::builder().configure(&settings);
    let chain =
        CredentialsProviderChain::first_try("Environment", EnvironmentVariableCredentialsProvider::new())
            .or_else("Profile", profile.build())
            .or_else("WebIdentityToken", web_identity.static_configuration(role).build());
    Some(chain)
}
