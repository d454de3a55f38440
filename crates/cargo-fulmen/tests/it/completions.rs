//! The completion script, in a real bash.

use std::process::Command;

use crate::sandbox::{expect_success, get_tool_path};

#[test]
fn bash_completes_builtin_commands_and_delegates_others_to_cargo() {
    let script = expect_success(Command::new(get_tool_path()).args(["completions", "bash"])).stdout;
    let complete = |line: &str| {
        let program = format!(
            r#"_cargo() {{ COMPREPLY=(cargo sees "${{COMP_WORDS[@]:1:COMP_CWORD}}"); }}
            {script}
            COMP_WORDS=({line}) COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _cargo_fulmen; echo -n "${{COMPREPLY[*]}}""#
        );
        expect_success(Command::new("bash").args(["-c", &program])).stdout
    };
    assert_eq!(complete("cargo fulmen do"), "doctor doc");
    assert_eq!(complete("cargo fulmen setup --c"), "--cpu --cuda");
    assert_eq!(complete("cargo fulmen setup --libtorch 2.1"), "2.11 2.12 2.13 2.14 2.15 2.16");
    assert_eq!(complete("cargo fulmen build --rel"), "cargo sees build --rel");
    assert_eq!(complete("cargo new --l"), "cargo sees new --l");
}
