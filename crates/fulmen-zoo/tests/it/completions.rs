//! The completion script, in a real bash.

use std::process::Command;

use crate::shell::Shell;

#[test]
fn bash_completes_commands_dotted_options_classes_and_choices() {
    let shell = Shell::new();
    let script = shell.run_ok("completions bash").out;
    let complete = |line: &str| {
        let program = format!(
            r#"{script}
            COMP_WORDS=({line}) COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _fulmen; echo -n "${{COMPREPLY[*]}}""#
        );
        let output = Command::new("bash").args(["-c", &program]).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert_eq!(complete("fulmen check"), "check-resume");
    assert_eq!(complete("fulmen fit --trainer.max_ep"), "--trainer.max_epochs");
    assert_eq!(complete("fulmen fit --data.batch_s"), "--data.batch_size");
    assert_eq!(complete("fulmen fit --model Ml"), "Mlp");
    assert_eq!(complete("fulmen fit --trainer.gradient_clip_algorithm ''"), "norm value");
    assert_eq!(complete("fulmen fit --config ''"), "");
    shell.assert_fails("completions csh", 2, &["bash, zsh, fish"]);
}
