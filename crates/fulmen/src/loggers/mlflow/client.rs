//! The HTTP client for an MLflow server. No other module has access to the credentials.

use crate::{Result, console};
use base64::prelude::{BASE64_STANDARD, Engine};
use fulmen_engine::config_error;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::Value;
use std::time::Duration;
use ureq::http::{HeaderValue, Request, Uri, header};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_MESSAGE_CHARS: usize = 300;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// A failed request.
#[derive(Debug)]
pub struct RequestError {
    /// The HTTP status, or `None` if there was no response.
    pub status: Option<u16>,
    /// MLflow's `error_code`. It is empty if the response came from a proxy.
    pub code: String,
    /// The delay that the server requested with `Retry-After`.
    pub retry_after: Option<Duration>,
    message: String,
}

impl RequestError {
    /// Whether MLflow's own client retries this error.
    pub fn is_transient(&self) -> bool {
        matches!(self.status, None | Some(408 | 429 | 500 | 502..=504))
    }

    /// Whether the server will never accept this request body.
    pub fn is_invalid_request(&self) -> bool {
        // A 400 without an `error_code` comes from a proxy or a host check, whatever the body is.
        self.status == Some(413) || self.status == Some(400) && !self.code.is_empty()
    }
}

impl std::fmt::Display for RequestError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.status {
            Some(status @ (401 | 403)) => write!(
                f,
                "status {status}; set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and \
                 MLFLOW_TRACKING_PASSWORD, and check the server's allowed hosts"
            ),
            Some(status) => write!(f, "status {status} {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for RequestError {}

pub struct Client {
    /// The server URL, without credentials.
    pub base_url: String,
    agent: ureq::Agent,
    authorization: Option<HeaderValue>,
    secrets: Vec<String>,
}

fn read_env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Client {
    /// `is_uri_stored` means that `tracking_uri` comes from a stored config, which may be another
    /// user's. Errors never include the raw URI, because it may contain a password.
    pub fn new(tracking_uri: Option<&str>, is_uri_stored: bool) -> Result<Self> {
        const EXAMPLE: &str = "a server URL, such as http://localhost:5000";
        let raw_uri = tracking_uri.map(str::to_owned).or_else(|| read_env("MLFLOW_TRACKING_URI"));
        let raw_uri = raw_uri.ok_or_else(|| {
            config_error!("MLFlowLogger needs `tracking_uri` or MLFLOW_TRACKING_URI: {EXAMPLE}")
        })?;
        // An unescaped `/`, `?` or `#` in a password would move part of it into the host.
        let uri = raw_uri.trim().parse::<Uri>().ok();
        let uri = uri.filter(|uri| !uri.path().contains('@') && !raw_uri.contains(['?', '#']));
        let parts =
            uri.as_ref().and_then(|uri| Some((uri.scheme_str()?, uri.authority()?, uri.path())));
        let Some((scheme @ ("http" | "https"), authority, path)) = parts else {
            return Err(config_error!("`tracking_uri` or MLFLOW_TRACKING_URI must be {EXAMPLE}"));
        };
        let (user_info, host) =
            authority.as_str().rsplit_once('@').unwrap_or(("", authority.as_str()));

        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let user_info =
            user_info.split_once(':').map(|(user, password)| (decode(user), decode(password)));
        let user_info = user_info
            .or(read_env("MLFLOW_TRACKING_USERNAME").zip(read_env("MLFLOW_TRACKING_PASSWORD")));
        // As in MLflow's client, a password takes precedence over a token.
        let (auth_scheme, mut secrets) = match user_info {
            Some((user, password)) => {
                ("Basic", vec![BASE64_STANDARD.encode(format!("{user}:{password}")), password])
            }
            None => ("Bearer", Vec::from_iter(read_env("MLFLOW_TRACKING_TOKEN"))),
        };
        let base_url = format!("{scheme}://{host}{}", path.trim_end_matches('/'));
        let is_named_by_user = !is_uri_stored
            || Self::new(None, false).is_ok_and(|from_env| from_env.base_url == base_url);
        if !is_named_by_user && !secrets.is_empty() {
            secrets.clear();
            console::print_line(&format!(
                "Your MLflow credentials are not sent to {base_url}, which only the stored config \
                 names. To send them, give that URL in MLFLOW_TRACKING_URI or with \
                 --trainer.logger.tracking_uri."
            ));
        }
        let authorization =
            secrets.first().map(|secret| format!("{auth_scheme} {}", secret.trim()));
        let mut authorization =
            (authorization.map(HeaderValue::try_from).transpose()).map_err(|_| {
                config_error!(
                    "MLFLOW_TRACKING_TOKEN contains characters that are invalid in an HTTP header"
                )
            })?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));

        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(REQUEST_TIMEOUT))
            .tls_config(crate::tls::config());
        Ok(Self { base_url, agent: config.build().into(), authorization, secrets })
    }

    pub fn get(&self, endpoint: &str) -> Result<Value, RequestError> {
        self.request_json("GET", &format!("mlflow/{endpoint}"), "application/json", ())
    }

    pub fn post(&self, endpoint: &str, body: &Value) -> Result<Value, RequestError> {
        self.request_json(
            "POST",
            &format!("mlflow/{endpoint}"),
            "application/json",
            body.to_string(),
        )
    }

    pub fn upload(&self, path: &str, bytes: Vec<u8>) -> Result<Value, RequestError> {
        let endpoint = format!("mlflow-artifacts/artifacts/{}", percent_encode(path));
        self.request_json("PUT", &endpoint, "application/octet-stream", bytes)
    }

    fn request_json(
        &self,
        method: &str,
        endpoint: &str,
        content_type: &str,
        body: impl ureq::AsSendBody,
    ) -> Result<Value, RequestError> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}/api/2.0/{endpoint}", self.base_url))
            .header(header::CONTENT_TYPE, content_type);
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let send_request = || -> Result<_, ureq::Error> {
            let mut response = self.agent.run(request.body(body)?)?;
            let retry_after = response.headers().get(header::RETRY_AFTER);
            let seconds = retry_after.and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
            Ok((response.status(), seconds, response.body_mut().read_to_vec()?))
        };
        let (status, seconds, response_body) =
            send_request().map_err(|error| self.create_error(None, "", &error.to_string()))?;
        let error = match serde_json::from_slice::<Value>(&response_body) {
            Ok(json) if status.is_success() => return Ok(json),
            Ok(json) => {
                let [code, message] =
                    ["error_code", "message"].map(|key| json[key].as_str().unwrap_or(""));
                self.create_error(Some(status.into()), code, message)
            }
            Err(_) => self.create_error(Some(status.into()), "", "with a body that is not JSON"),
        };
        let retry_after = seconds.map(|seconds| Duration::from_secs(seconds.into()));
        Err(RequestError { retry_after, ..error })
    }

    /// Redacts the credentials, because a server may echo the request headers.
    fn create_error(&self, status: Option<u16>, code: &str, message: &str) -> RequestError {
        let secrets = self.secrets.iter().map(|secret| secret.trim()).filter(|s| !s.is_empty());
        let message = secrets.fold(message.to_owned(), |text, secret| text.replace(secret, "***"));
        let message = message.chars().filter(|c| !c.is_control()).take(MAX_MESSAGE_CHARS).collect();
        RequestError { status, code: code.to_owned(), retry_after: None, message }
    }
}
