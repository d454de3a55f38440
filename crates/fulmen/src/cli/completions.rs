//! Generates shell completion scripts from the `--help` text.

use std::collections::BTreeMap;

use super::args::COMMANDS;
use super::config::ConfigDiagnostic;
use super::{Cli, help};

const SHELLS: [&str; 3] = ["bash", "zsh", "fish"];

pub(super) fn generate_script(cli: &Cli, shell: &str) -> Result<String, ConfigDiagnostic> {
    if !SHELLS.contains(&shell) {
        return Err(ConfigDiagnostic::new(format!(
            "`completions`: expected one of {}, got `{shell}`",
            SHELLS.join(", ")
        )));
    }
    let program = super::get_program_name();
    if !is_shell_safe(&program) {
        return Err(ConfigDiagnostic::new(format!(
            "cannot generate completions for the program name `{program}`: use only letters, digits, `-`, `_`, `.`"
        )));
    }
    let help = help::render(cli, None, None)?;
    let flags = parse_flags(&help);
    let commands: Vec<_> = COMMANDS.iter().map(|(_, name, _)| *name).collect();
    let (commands, shells) = (format!("{} completions", commands.join(" ")), SHELLS.join(" "));
    let names = flags.keys().copied().collect::<Vec<_>>().join(" ");
    let with_values = flags.iter().filter(|(_, values)| !values.is_empty());
    let cases =
        with_values.map(|(flag, values)| format!("    {flag}) found='{}' ;;\n", values.join(" ")));
    let cases = format!("    completions) found='{shells}' ;;\n{}", cases.collect::<String>());
    let function = format!("_{}", program.replace(['-', '.'], "_"));
    Ok(match shell {
        "bash" => format!(
            "{function}() {{
    local found=
    case ${{COMP_WORDS[COMP_CWORD - 1]}} in
{cases}    esac
    ((COMP_CWORD == 1)) && found='{commands}'
    [[ ${{COMP_WORDS[COMP_CWORD]}} == -* ]] && found='{names}'
    COMPREPLY=($(compgen -W \"$found\" -- \"${{COMP_WORDS[COMP_CWORD]}}\"))
}}
complete -o default -F {function} {program}\n"
        ),
        "zsh" => format!(
            "{function}() {{
    local found=
    case $words[CURRENT-1] in
{cases}    esac
    ((CURRENT == 2)) && found='{commands}'
    [[ $PREFIX == -* ]] && found='{names}'
    compadd -- $=found || _files
}}
compdef {function} {program}\n"
        ),
        _ => {
            let options = flags.iter().map(|(flag, values)| match &values[..] {
                [] => format!("-l {} -r", &flag[2..]),
                values => format!("-l {} -x -a '{}'", &flag[2..], values.join(" ")),
            });
            let words = [
                format!("-n __fish_use_subcommand -f -a '{commands}'"),
                format!("-n '__fish_seen_subcommand_from completions' -f -a '{shells}'"),
            ];
            let lines = words.into_iter().chain(options);
            lines.map(|line| format!("complete -c {program} {line}\n")).collect()
        }
    })
}

/// Maps each flag in the help text to the class names or literal values that it accepts.
fn parse_flags(help: &str) -> BTreeMap<&str, Vec<&str>> {
    let mut flags = BTreeMap::<_, Vec<_>>::new();
    for line in help.lines() {
        // A class is `--model Mlp`, and an option `  --trainer.accelerator auto|cpu`.
        let entry = line.strip_prefix("  ").unwrap_or(line);
        let mut words = entry.split([' ', '+', '=']);
        let Some(flag) = words.next().filter(|word| word.starts_with("--") && is_shell_safe(word))
        else {
            continue;
        };
        let values = flags.entry(flag).or_default();
        let is_class = entry == line;
        for value in words.find(|word| !word.is_empty()).unwrap_or_default().split('|') {
            let is_placeholder = !is_class && value.chars().all(|c| c.is_ascii_uppercase());
            if is_shell_safe(value) && !is_placeholder && !values.contains(&value) {
                values.push(value);
            }
        }
    }
    flags
}

/// Whether `word` needs no quoting in any supported shell.
fn is_shell_safe(word: &str) -> bool {
    !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
}
