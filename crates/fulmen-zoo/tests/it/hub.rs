//! Downloads from a mock Hugging Face Hub on loopback.

use std::collections::VecDeque;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::pretrained::{TEXT_FLAGS, assert_gpt2_loss, create_gpt2_shell};
use crate::shell::{Shell, get_fixture_path};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TRUNCATED_LENGTH: usize = 100;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Status(u16),
    Truncate,
    IgnoreRange,
}

/// Serves `tiny/gpt2`. As on the real Hub, small files redirect within the origin, and the weights
/// redirect to a storage server.
#[derive(Default)]
struct MockHub {
    endpoint: String,
    storage_url: String,
    /// The request line and headers of each request, in lower case.
    requests: Mutex<Vec<String>>,
    /// The faults of the storage server's next responses.
    faults: Mutex<VecDeque<Fault>>,
}

impl MockHub {
    fn start(faults: &[Fault]) -> Arc<Self> {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage_url] = listeners
            .each_ref()
            .map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let faults = Mutex::new(faults.iter().copied().collect());
        let hub = Arc::new(Self { endpoint, storage_url, faults, ..Self::default() });
        for listener in listeners {
            let hub = hub.clone();
            std::thread::spawn(move || {
                for mut stream in listener.incoming().flatten() {
                    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                    let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                    let request = request.join("\n").to_lowercase();
                    hub.requests.lock().unwrap().push(request.clone());
                    let _ = stream.write_all(&hub.build_response(&request));
                }
            });
        }
        hub
    }

    fn build_response(&self, request: &str) -> Vec<u8> {
        let read_file = |name: &str| fs::read(get_fixture_path("gpt2").join(name)).unwrap();
        let redirect = |url: String| (format!("307 Redirect\r\nLocation: {url}"), Vec::new());
        let path = request.split(' ').nth(1).unwrap_or("");
        let fault = (path == "/storage").then(|| self.faults.lock().unwrap().pop_front()).flatten();
        let offset = parse_range_start(request).filter(|_| fault != Some(Fault::IgnoreRange));
        let (status, body) =
            match (path.strip_prefix(&format!("/tiny/gpt2/resolve/{COMMIT}/")), fault) {
                (_, Some(Fault::Status(status))) => (format!("{status} Error"), Vec::new()),
                (Some("model.safetensors"), _) => redirect(format!("{}/storage", self.storage_url)),
                (Some(name), _) => redirect(format!("/cache/{name}")),
                _ if path.starts_with("/cache/") => {
                    ("200 OK".into(), read_file(&path["/cache/".len()..]))
                }
                _ if path == "/storage" => {
                    let status = if offset.is_some() { "206 Partial Content" } else { "200 OK" };
                    (status.into(), read_file("model.safetensors").split_off(offset.unwrap_or(0)))
                }
                _ if path.starts_with("/api/models/tiny/gpt2/revision/") => {
                    let files = ["config.json", "model.safetensors", "tokenizer.json"]
                        .map(|name| json!({ "rfilename": name }));
                    (
                        "200 OK".into(),
                        json!({ "sha": COMMIT, "siblings": files }).to_string().into(),
                    )
                }
                _ => ("404 Not Found".into(), Vec::new()),
            };
        let length = body.len();
        let headers =
            format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
        let sent_length = if fault == Some(Fault::Truncate) { TRUNCATED_LENGTH } else { length };
        [headers.as_bytes(), &body[..sent_length]].concat()
    }

    /// Removes and returns the requests to the storage server, and those to the Hub.
    fn take_requests(&self) -> (Vec<String>, Vec<String>) {
        let mut requests = self.requests.lock().unwrap();
        requests.drain(..).partition(|request| request.starts_with("get /storage"))
    }

    /// Runs `fulmen test` on a model from this Hub. Returns the metrics, or stderr on failure.
    fn run_test(
        &self,
        shell: &Shell,
        model: &str,
        flags: &str,
        variable: Option<&str>,
    ) -> Result<Value, String> {
        let mut command = shell.command(&format!(
            "test {TEXT_FLAGS} --model.pretrained {model} --data.tokenizer {model} --json {flags}"
        ));
        command
            .env("HF_ENDPOINT", &self.endpoint)
            .env("HF_HUB_CACHE", shell.path("cache"))
            .env("HF_TOKEN", "hf_secret")
            .env("NO_PROXY", "*")
            .env_remove("HF_HUB_OFFLINE")
            .env_remove("TRANSFORMERS_OFFLINE")
            .envs(variable.map(|name| (name, "1")));
        let output = command.output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(!stderr.contains("hf_secret"), "{stderr}");
        serde_json::from_slice(&output.stdout).map_err(|_| stderr)
    }
}

fn parse_range_start(request: &str) -> Option<usize> {
    request.split_once("range: bytes=")?.1.split_once('-')?.0.parse().ok()
}

#[test]
fn two_ranks_download_once_and_only_the_endpoint_receives_the_token() {
    let (shell, hub) = (create_gpt2_shell(), MockHub::start(&[Fault::Status(503)]));
    assert_gpt2_loss(&hub.run_test(&shell, "tiny/gpt2", "--trainer.devices 2", None).unwrap());
    let (storage_requests, hub_requests) = hub.take_requests();
    // The retry's delay gives the second rank time to reach the download.
    assert_eq!(storage_requests.len(), 2);
    assert!(storage_requests.iter().all(|request| !request.contains("hf_secret")));
    assert_eq!(hub_requests.iter().filter(|request| request.starts_with("get /cache")).count(), 2);
    assert!(hub_requests.iter().all(|request| request.contains("bearer hf_secret")));
    assert_eq!(shell.read("cache/models--tiny--gpt2/refs/main"), COMMIT);

    for model in ["tiny/gpt2".to_owned(), format!("tiny/gpt2@{COMMIT}")] {
        assert_gpt2_loss(&hub.run_test(&shell, &model, "", None).unwrap());
    }
    assert_eq!(hub.take_requests(), (Vec::<String>::new(), Vec::<String>::new()));
}

#[test]
fn offline_variables_prevent_requests() {
    let (shell, hub) = (create_gpt2_shell(), MockHub::start(&[]));
    for variable in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        assert!(
            hub.run_test(&shell, "tiny/gpt2", "", Some(variable)).unwrap_err().contains(variable)
        );
    }
    assert_eq!(hub.take_requests(), (Vec::<String>::new(), Vec::<String>::new()));
}

#[test]
fn interrupted_download_resumes_in_a_retry_and_in_a_later_process() {
    let faults = [Fault::Truncate, Fault::Truncate, Fault::Status(400)];
    let (shell, hub) = (create_gpt2_shell(), MockHub::start(&faults));
    let stderr = hub.run_test(&shell, "tiny/gpt2", "", None).unwrap_err();
    assert!(stderr.contains("could not download model.safetensors"), "{stderr}");
    assert_gpt2_loss(&hub.run_test(&shell, "tiny/gpt2", "", None).unwrap());
    let offsets =
        Vec::from_iter(hub.take_requests().0.iter().map(|request| parse_range_start(request)));
    assert_eq!(offsets, [None, Some(99), Some(198), Some(198)]);
    let snapshot = shell.path("cache/models--tiny--gpt2/snapshots").join(COMMIT);
    assert_eq!(snapshot.read_dir().unwrap().count(), 3);
}

#[test]
fn download_restarts_if_the_server_ignores_the_range() {
    let hub = MockHub::start(&[Fault::Truncate, Fault::IgnoreRange]);
    assert_gpt2_loss(&hub.run_test(&create_gpt2_shell(), "tiny/gpt2", "", None).unwrap());
}

#[test]
fn unknown_model_is_reported_without_retries() {
    let hub = MockHub::start(&[]);
    let stderr = hub.run_test(&create_gpt2_shell(), "tiny/gtp2", "", None).unwrap_err();
    assert!(
        stderr.contains("`tiny/gtp2` is not a local path") && stderr.contains("404"),
        "{stderr}"
    );
    assert_eq!(hub.take_requests().1.len(), 1);
}
