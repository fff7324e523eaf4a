//! The class of each error of SQS and SNS.

use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_runtime_api::client::result::SdkError;
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use txoutbox_core::{Error, ErrorKind, PublishError};

/// These and the next are errors of the service or the account, which say nothing about a queue or a message.
const OUTAGES: [&str; 3] = ["Throttl", "RequestLimitExceeded", "RequestExpired"];
const REFUSED_CREDENTIALS: [&str; 6] = [
    "ExpiredToken",
    "InvalidClientTokenId",
    "UnrecognizedClient",
    "InvalidSecurity",
    "Signature",
    "AuthenticationToken",
];

fn refuses_credentials(code: &str) -> bool {
    REFUSED_CREDENTIALS.iter().any(|sign| code.contains(sign))
}

/// An error that `service` gave for an entry, or for a whole request.
pub fn refusal(service: &str, code: &str, message: &str, senders_fault: bool) -> PublishError {
    classified(code, senders_fault, answer(service, code, message))
}

fn answer(service: &str, code: &str, message: &str) -> Error {
    Error::new(ErrorKind::Other, format!("{service} answered {code}: {message}"))
}

fn classified(code: &str, senders_fault: bool, answer: Error) -> PublishError {
    let text = answer.to_string();
    if !senders_fault || refuses_credentials(code) || OUTAGES.iter().any(|outage| code.contains(outage)) {
        PublishError::unavailable(answer)
    } else if ["must be shorter", "too long", "TooLong"].iter().any(|sign| text.contains(sign)) {
        PublishError::too_large(answer)
    } else if code == "InvalidMessageContents" {
        PublishError::rejected(answer)
    } else {
        PublishError::failed(answer)
    }
}

/// The same for a request that failed in any way.
pub fn request_error<E>(service: &str, error: SdkError<E, HttpResponse>) -> PublishError
where
    E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
{
    match (error.code(), error.raw_response().map(|response| response.status().as_u16())) {
        (Some(code), Some(status)) => {
            let senders_fault = status < 500 && !matches!(status, 408 | 429);
            let answer = answer(service, code, error.message().unwrap_or_default());
            let code = code.to_owned();
            classified(&code, senders_fault, answer.with_source(error))
                .with_refused_credentials(refuses_credentials(&code))
        }
        _ => PublishError::unavailable(error),
    }
}
