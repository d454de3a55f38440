//! Runs the `fulmen` binary in a temporary directory.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use fulmen::Checkpoint;
use fulmen::nn::weights::RawTensor;
use npyz::WriterBuilder;
use serde_json::Value;
use tempfile::TempDir;

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub struct Shell(TempDir);

pub struct CommandOutput {
    pub out: String,
    pub err: String,
}

impl Shell {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Creates a temporary directory with a copy of the files of the fixture `name`.
    pub fn from_fixture(name: &str) -> Self {
        let shell = Self::new();
        for file in get_fixture_path(name).read_dir().unwrap().map(Result::unwrap) {
            fs::copy(file.path(), shell.path(file.file_name())).unwrap();
        }
        shell
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write_npz(&self, name: &str, arrays: &[(&str, Vec<u8>)]) {
        let mut zip = zip::ZipWriter::new(File::create(self.path(name)).unwrap());
        for (name, bytes) in arrays {
            zip.start_file(format!("{name}.npy"), zip::write::SimpleFileOptions::default())
                .unwrap();
            zip.write_all(bytes).unwrap();
        }
        zip.finish().unwrap();
    }

    /// Builds the command, splitting `command_line` on whitespace. `~` encodes a space in an argument.
    pub fn command(&self, command_line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_fulmen"));
        command.args(command_line.split_whitespace().map(|argument| argument.replace('~', " ")));
        // Tests run in parallel, and idle OpenMP threads busy-wait.
        command
            .current_dir(self.path(""))
            .env("OMP_NUM_THREADS", "1")
            .env("OMP_WAIT_POLICY", "passive");
        command
    }

    #[track_caller]
    fn run_with_exit_code(&self, command_line: &str, expected_code: i32) -> CommandOutput {
        let Output { status: exit_status, stdout, stderr } =
            self.command(command_line).output().unwrap();
        let [out, err] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(exit_status.code(), Some(expected_code), "fulmen {command_line}\n{err}");
        assert!(!err.contains("panic"), "fulmen {command_line}\n{err}");
        CommandOutput { out, err }
    }

    #[track_caller]
    pub fn run_ok(&self, command_line: &str) -> CommandOutput {
        self.run_with_exit_code(command_line, 0)
    }

    #[track_caller]
    pub fn run_json(&self, command_line: &str) -> Value {
        serde_json::from_str(&self.run_ok(&format!("{command_line} --json")).out).unwrap()
    }

    /// Asserts that the command exits with `expected_code` and its error contains all `fragments`.
    #[track_caller]
    pub fn assert_fails(&self, command_line: &str, expected_code: i32, fragments: &[&str]) {
        let CommandOutput { out, err } = self.run_with_exit_code(command_line, expected_code);
        assert_eq!(out, "", "fulmen {command_line}");
        let (_, error) = err.split_once("error: ").unwrap();
        fragments.iter().for_each(|fragment| {
            assert!(
                error.contains(fragment),
                "fulmen {command_line}: expected `{fragment}` in: {error}"
            )
        });
    }

    /// Returns the non-empty cells of the column `name` in the CSV file `file`.
    pub fn read_csv_column(&self, file: &str, name: &str) -> Vec<f64> {
        let mut reader = csv::Reader::from_path(self.path(file)).unwrap();
        let index = reader.headers().unwrap().iter().position(|header| header == name).unwrap();
        let rows = reader.into_records().map(Result::unwrap).filter(|row| !row[index].is_empty());
        rows.map(|row| row[index].parse().unwrap()).collect()
    }

    pub fn read_last_checkpoint(&self, run_dir: &str) -> Checkpoint {
        Checkpoint::read(self.path(run_dir).join("checkpoints/last.safetensors")).unwrap()
    }

    /// Returns whether the last checkpoints of the runs `a` and `b` have bit-identical weights.
    pub fn have_equal_weights(&self, a: &str, b: &str) -> bool {
        let read_weights = |run_dir| -> Vec<_> {
            self.read_last_checkpoint(run_dir)
                .weights
                .values()
                .map(|tensor| RawTensor::from_tensor(tensor).unwrap())
                .collect()
        };
        read_weights(a) == read_weights(b)
    }
}

pub fn encode_npy<T: npyz::AutoSerialize>(
    shape: &[u64],
    values: impl IntoIterator<Item = T>,
) -> Vec<u8> {
    let mut bytes = Vec::new();
    let options = npyz::WriteOptions::new().default_dtype().shape(shape);
    let mut writer = options.writer(&mut bytes).begin_nd().unwrap();
    writer.extend(values).unwrap();
    writer.finish().unwrap();
    bytes
}
