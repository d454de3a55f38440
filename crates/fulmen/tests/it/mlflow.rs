//! The MLflow logger, against a mock server on loopback with the real server's limits and errors.

use crate::support::*;
use fulmen::RunConfig;
use fulmen::callbacks::LambdaCallback;
use fulmen::loggers::MLFlowLogger;
use fulmen::prelude::*;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

#[derive(Default)]
struct ServerState {
    is_down: bool,
    /// The response to the first request to each of these endpoints is lost after it has taken
    /// effect.
    dropped_responses: Vec<&'static str>,
    /// Each entry fails one request whose endpoint contains the string, with that status.
    failures: Vec<(&'static str, u16)>,
    is_run_deleted: bool,
    has_experiment: bool,
    runs: Vec<Value>,
    metrics: Vec<Value>,
    params: BTreeMap<String, Value>,
    tags: BTreeMap<String, Value>,
    statuses: Vec<Value>,
    files: Vec<String>,
    authorization: String,
}

impl ServerState {
    fn handle_request(&mut self, endpoint: &str, body: &Value) -> (u16, Value) {
        if let Some(index) = self.failures.iter().position(|(name, _)| endpoint.contains(name)) {
            return (
                self.failures.remove(index).1,
                json!({ "error_code": "TEMPORARILY_UNAVAILABLE" }),
            );
        }
        let info = |index| json!({ "info": { "run_id": format!("r{index}"), "artifact_uri": "mlflow-artifacts:/1/r/artifacts" } });
        let response = match endpoint.trim_start_matches("mlflow/") {
            _ if self.is_down => return (503, json!({ "message": self.authorization })),
            _ if endpoint.contains("get-by-name") && !self.has_experiment => {
                return (404, json!({ "error_code": "RESOURCE_DOES_NOT_EXIST" }));
            }
            _ if endpoint.contains("experiments/") => {
                self.has_experiment = true;
                json!({ "experiment_id": "1", "experiment": { "experiment_id": "1" } })
            }
            _ if endpoint.contains("runs/get?") => {
                let stage = if self.is_run_deleted { "deleted" } else { "active" };
                json!({ "run": { "info": { "lifecycle_stage": stage } } })
            }
            "runs/update" | "runs/log-batch" if self.is_run_deleted => {
                return (400, json!({ "error_code": "INVALID_PARAMETER_VALUE" }));
            }
            "runs/search" => {
                let filter = body["filter"].as_str().unwrap();
                let matching_index = self
                    .runs
                    .iter()
                    .position(|run| filter.contains(run["tags"][0]["value"].as_str().unwrap()));
                matching_index.map_or(json!({}), |index| json!({ "runs": [info(index)] }))
            }
            "runs/create" => {
                self.runs.push(body.clone());
                json!({ "run": info(self.runs.len() - 1) })
            }
            "runs/update" => {
                self.statuses.push(json!([body["run_id"], body["status"]]));
                json!({})
            }
            "runs/log-batch" if self.accept_batch(body) => json!({}),
            "runs/log-batch" => return (400, json!({ "error_code": "INVALID_PARAMETER_VALUE" })),
            upload => {
                self.files.push(upload.replace("mlflow-artifacts/artifacts/1/r/artifacts/", ""));
                json!({})
            }
        };
        match self.dropped_responses.extract_if(.., |name| endpoint.ends_with(*name)).next() {
            Some(_) => (504, json!({})),
            None => (200, response),
        }
    }

    fn accept_batch(&mut self, body: &Value) -> bool {
        let [metrics, params, tags] =
            ["metrics", "params", "tags"].map(|key| body[key].as_array().unwrap());
        let key = |entry: &Value| entry["key"].as_str().unwrap().to_owned();
        // Python's `\w` matches neither combining marks nor circled letters.
        let is_word = |c: char| c.is_alphanumeric() && !"\u{93f}\u{940}Ⓐ".contains(c);
        let has_valid_key = |entry| key(entry).chars().all(|c| is_word(c) || "_-. :/".contains(c));
        let changes_param =
            |param: &Value| self.params.get(&key(param)).is_some_and(|old| *old != param["value"]);
        let is_valid = metrics.len() + params.len() + tags.len() <= 1000
            && params.len().max(tags.len()) <= 100
            && metrics.iter().chain(params).chain(tags).all(has_valid_key)
            && !params.iter().any(changes_param);
        if is_valid {
            let new: Vec<_> =
                metrics.iter().filter(|metric| !self.metrics.contains(metric)).cloned().collect();
            self.metrics.extend(new);
            self.params.extend(params.iter().map(|param| (key(param), param["value"].clone())));
            self.tags.extend(tags.iter().map(|tag| (key(tag), tag["value"].clone())));
        }
        is_valid
    }

    fn get_history(&self, key: &str) -> Value {
        let points = self.metrics.iter().filter(|metric| metric["key"] == key);
        points.map(|metric| json!([metric["step"], metric["value"]])).collect()
    }
}

#[derive(Clone)]
struct Server(Arc<Mutex<ServerState>>, String);

impl Server {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self(Arc::default(), listener.local_addr().unwrap().to_string());
        let thread_server = server.clone();
        std::thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|stream| drop(thread_server.handle_connection(&stream)))
        });
        server
    }

    fn handle_connection(&self, mut stream: &TcpStream) -> std::io::Result<()> {
        let mut reader = BufReader::new(stream);
        let header_lines: Vec<_> = reader
            .by_ref()
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let header =
            |name| header_lines.iter().find_map(|line| line.strip_prefix(name)).unwrap_or("0");
        let mut body = vec![0; header("content-length: ").parse().unwrap()];
        reader.read_exact(&mut body)?;
        let endpoint =
            header_lines[0].split(' ').nth(1).unwrap().strip_prefix("/api/2.0/").unwrap();
        self.lock_state().authorization = header("authorization: ").to_owned();
        let (status, response) = self
            .lock_state()
            .handle_request(endpoint, &serde_json::from_slice(&body).unwrap_or_default());
        let response = response.to_string();
        let length = response.len();
        write!(
            stream,
            "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{response}"
        )
    }

    fn lock_state(&self) -> MutexGuard<'_, ServerState> {
        self.0.lock().unwrap()
    }

    /// Does not wait for the default `flush_timeout` while the server is down.
    fn create_outage_logger(&self) -> MLFlowLogger {
        match self.lock_state().is_down {
            true => self.create_logger().flush_timeout(Duration::from_millis(100)),
            false => self.create_logger(),
        }
    }

    fn create_logger(&self) -> MLFlowLogger {
        MLFlowLogger::new("tests").tracking_uri(format!("http://{}", self.1))
    }
}

fn with_config(trainer: Trainer, document: Value) -> Trainer {
    trainer.config(RunConfig { document, fixed: Value::Null })
}

#[test]
fn resume_continues_mlflow_run_without_duplicate_steps() {
    let (server, directory, mut task) = (Server::start(), create_temp_dir(), Toy::new());
    let data = || create_scalar_loader(&[1.0, 2.0, 3.0, 4.0, 5.0]);
    let trainer = |note: &str| {
        let trainer = create_saving_trainer(&directory)
            .save_every(Span::Steps(3))
            .add_logger(server.create_logger());
        with_config(trainer, json!({ "note": note }))
    };
    assert_fails(
        trainer("first").callback(CrashAfter(5)).fit(&mut task, data()),
        &["injected crash"],
    );
    trainer("second").fit(&mut task, data()).unwrap();
    trainer("third").test(&mut task, create_scalar_loader(&[1.0])).unwrap();

    let state = server.lock_state();
    assert_eq!(state.get_history("x"), json!([[1, 1.0], [2, 2.0], [3, 3.0], [4, 4.0], [5, 5.0]]));
    assert_eq!(state.get_history("test_w"), json!([[0, -15.0]]));
    let statuses = ["RUNNING", "FAILED", "RUNNING", "FINISHED"].map(|status| json!(["r0", status]));
    assert_eq!((state.runs.len(), &state.statuses[..]), (1, &statuses[..]));
    assert_eq!([&state.params["note"], &state.tags["changed.note"]], ["first", "second"]);
    assert!(state.files.contains(&"report.html".to_owned()));
}

#[test]
fn entries_from_outage_are_sent_later_within_batch_limits() {
    let (server, directory) = (Server::start(), create_temp_dir());
    let fit = || {
        let log_edge_cases = LambdaCallback::new().on_train_end(|_, cx| {
            (0..1500).for_each(|index| drop(cx.log(&format!("many/{index}"), index)));
            cx.log("a@b", f64::NEG_INFINITY);
            cx.log_text("../note", "text")
        });
        let document = (0..250).map(|index| (format!("p{index}"), json!(index))).collect();
        let trainer = create_saving_trainer(&directory)
            .callback(log_edge_cases)
            .add_logger(server.create_outage_logger());
        with_config(trainer, document)
            .fit(&mut Toy::new(), create_scalar_loader(&[1.0, 2.0]))
            .unwrap()
    };
    server.lock_state().is_down = true;
    assert_eq!(fit().global_step, 2);
    server.lock_state().is_down = false;
    server.lock_state().dropped_responses = vec!["runs/create", "runs/log-batch"];
    assert!(fit().was_finished);

    let state = server.lock_state();
    assert_eq!((state.runs.len(), state.params.len(), state.metrics.len()), (1, 250, 1503));
    assert_eq!(state.get_history("a_b"), json!([[2, "-Infinity"]]));
    assert_eq!(state.files, ["__/note/step-000002.txt", "config.yaml", "report.html"]);
}

#[test]
fn transient_errors_are_retried_after_last_step() {
    let (server, directory) = (Server::start(), create_temp_dir());
    let failing_server = server.clone();
    let fail_at_end = LambdaCallback::new().on_train_end(move |_, cx| {
        failing_server.lock_state().failures =
            vec![("runs/update", 429), ("artifacts/", 429), ("artifacts/", 500)];
        cx.log_text("note", "text")
    });
    let logger = server.create_logger().flush_timeout(Duration::from_secs(120));
    create_saving_trainer(&directory)
        .callback(fail_at_end)
        .add_logger(logger)
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0]))
        .unwrap();
    let state = server.lock_state();
    assert_eq!(state.statuses.last(), Some(&json!(["r0", "FINISHED"])));
    assert_eq!(state.files, ["note/step-000001.txt", "report.html"]);
}

#[test]
fn rejected_upload_stays_pending_without_blocking_status() {
    let (server, directory) = (Server::start(), create_temp_dir());
    let fit = || {
        let log_note = LambdaCallback::new().on_train_start(|_, cx| cx.log_text("note", "text"));
        let mut trainer =
            create_saving_trainer(&directory).callback(log_note).add_logger(server.create_logger());
        trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0])).unwrap()
    };
    server.lock_state().failures = vec![("artifacts/", 403); 100];
    fit();
    assert_eq!(server.lock_state().statuses.last(), Some(&json!(["r0", "FINISHED"])));
    server.lock_state().failures.clear();
    fit();
    assert_eq!(server.lock_state().files, ["note/step-000000.txt", "report.html"]);
}

#[test]
fn entries_for_deleted_run_are_sent_after_it_is_restored() {
    let (server, directory) = (Server::start(), create_temp_dir());
    for (epochs, is_run_deleted) in [(1, false), (2, true), (2, false)] {
        server.lock_state().is_run_deleted = is_run_deleted;
        let mut trainer =
            create_saving_trainer(&directory).max_epochs(epochs).add_logger(server.create_logger());
        trainer.fit(&mut Toy::new(), create_scalar_loader(&[3.0])).unwrap();
    }
    assert_eq!(server.lock_state().get_history("x"), json!([[1, 3.0], [2, 3.0]]));
}

#[test]
fn new_fit_first_sends_journal_of_finished_fit() {
    let (server, directory) = (Server::start(), create_temp_dir());
    for (value, is_down) in [(1.0, true), (2.0, false)] {
        server.lock_state().is_down = is_down;
        let trainer = create_saving_trainer(&directory).enable_checkpointing(false);
        trainer
            .add_logger(server.create_outage_logger())
            .fit(&mut Toy::new(), create_scalar_loader(&[value]))
            .unwrap();
    }
    assert_eq!(server.lock_state().get_history("x"), json!([[1, 1.0], [1, 2.0]]));
}

#[test]
fn invalid_or_colliding_names_lose_no_other_entry() {
    let (server, directory) = (Server::start(), create_temp_dir());
    let logger = server.create_logger().tag("ट\u{940}म", "kept").tag("Ⓐ", "rejected");
    let document = json!({ "a<b": 1, "a>b": 2, "depth": 3 });
    with_config(create_saving_trainer(&directory).add_logger(logger), document)
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0]))
        .unwrap();
    let state = server.lock_state();
    assert_eq!(Vec::from_iter(state.params.values()), ["1", "2", "3"]);
    assert_eq!(Vec::from_iter(state.tags.values()), ["kept"]);
    assert_eq!(state.get_history("x"), json!([[1, 1.0]]));
}

#[test]
fn unresponsive_server_does_not_block_fit() {
    let (unresponsive, directory) = (TcpListener::bind("127.0.0.1:0").unwrap(), create_temp_dir());
    let uri = format!("http://{}", unresponsive.local_addr().unwrap());
    let logger =
        MLFlowLogger::new("tests").tracking_uri(uri).flush_timeout(Duration::from_millis(50));
    let report = create_saving_trainer(&directory)
        .add_logger(logger)
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0; 3]))
        .unwrap();
    assert_eq!(report.global_step, 3);
}

fn any_file_contains(directory: &Path, text: &str) -> bool {
    directory.read_dir().unwrap().map(|entry| entry.unwrap().path()).any(|path| {
        match path.is_dir() {
            true => any_file_contains(&path, text),
            false => String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains(text),
        }
    })
}

#[test]
fn password_is_sent_to_server_and_not_stored() {
    let (server, directory) = (Server::start(), create_temp_dir());
    let logger =
        server.create_logger().tracking_uri(format!("http://ada:open%20sesame@{}/", server.1));
    create_saving_trainer(&directory)
        .add_logger(logger)
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0]))
        .unwrap();
    assert_eq!(server.lock_state().authorization, "Basic YWRhOm9wZW4gc2VzYW1l");
    assert!(any_file_contains(directory.path(), &server.1));
    assert!(
        !any_file_contains(directory.path(), "sesame")
            && !any_file_contains(directory.path(), "YWRhOm9w")
    );
}

#[test]
fn checkpoints_do_not_depend_on_mlflow_run() {
    let server = Server::start();
    let fit = |trainer| {
        apply_test_defaults(trainer)
            .add_logger(server.create_logger())
            .fit(&mut Toy::new(), create_scalar_loader(&[1.0; 2]))
    };
    fulmen::testing::check_resume(fit).unwrap();
    assert_eq!(server.lock_state().runs.len(), 2);
}
