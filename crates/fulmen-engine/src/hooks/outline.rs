//! Formats the built-in loops and the hook table as text.

use super::Hook::{self, *};
use super::{HookKind, HookOrder, RETIRED};
use crate::base::Stage;
use std::fmt::Write;

enum Line {
    Hooks(Vec<Hook>),
    Block(&'static str, Vec<Line>),
}
use Line::{Block, Hooks};

fn outline_evaluation(stage: Stage, order: &HookOrder) -> Vec<Line> {
    let hooks = order.get_evaluation_hooks(stage);
    let step = [hooks.batch_start, Hook::get_step_hook(stage), hooks.batch_end];
    vec![
        Hooks(hooks.start.into()),
        Block("for each batch", vec![Hooks([order.transfer, &step].concat())]),
        Hooks([hooks.outputs.as_slice(), &[hooks.epoch_end], hooks.end].concat()),
    ]
}

fn outline_training(order: &HookOrder) -> Vec<Line> {
    let outline_scheduler = |condition| Block(condition, vec![Hooks(vec![LrSchedulerStep])]);
    let update = vec![Hooks(order.list_update_hooks()), outline_scheduler("if due by steps")];
    let batch = vec![
        Hooks(order.transfer.into()),
        outline_scheduler("if due by steps and it needs a metric"),
        Hooks([&[OnTrainBatchStart, TrainingStep], order.backward].concat()),
        Block("when the accumulation window closes", update),
        Hooks(vec![OnTrainBatchEnd]),
        Block("if validation is due", outline_evaluation(Stage::Validate, order)),
    ];
    let epoch = vec![
        Hooks(vec![OnTrainEpochStart]),
        Block("for each batch", batch),
        Hooks(vec![TrainingEpochEnd, OnTrainEpochEnd]),
        outline_scheduler("if due by epochs"),
    ];
    let sanity_check = vec![
        Hooks(vec![OnSanityCheckStart, ValDataloader]),
        Block("validation, as below", vec![]),
        Hooks(vec![OnSanityCheckEnd]),
    ];
    vec![
        Hooks(vec![ConfigureOptimizers, OnFitStart]),
        Block("the sanity check", sanity_check),
        Hooks(vec![TrainDataloader, OnTrainStart]),
        Block("for each epoch", epoch),
        Block("validation, if the last update has had none", vec![]),
        Hooks(vec![OnTrainEnd, OnFitEnd]),
        Block("validation, after either hook if the weights have changed", vec![]),
    ]
}

fn write_lines(text: &mut String, lines: &[Line], depth: usize, annotate: &dyn Fn(Hook) -> String) {
    let indent = "  ".repeat(depth);
    for line in lines {
        match line {
            Block(title, body) => {
                let _ = writeln!(text, "{indent}{title}{}", if body.is_empty() { "" } else { ":" });
                write_lines(text, body, depth + 1, annotate);
            }
            Hooks(hooks) => {
                for hook in hooks {
                    let line = format!("{:<40}{}", format!("{indent}{hook}"), annotate(*hook));
                    let _ = writeln!(text, "{}", line.trim_end());
                }
            }
        }
    }
}

/// Formats the built-in loop of `stage`, with the result of `annotate` after each hook.
pub(crate) fn format_outline(
    stage: Stage,
    order: &HookOrder,
    annotate: &dyn Fn(Hook) -> String,
) -> String {
    let mut lines = vec![Hooks(vec![ConfigureCallbacks, PrepareData, Setup, ConfigureModel])];
    if stage == Stage::Fit {
        lines.extend(outline_training(order));
    } else {
        lines.push(Hooks(vec![Hook::get_loader_hook(stage)]));
        lines.extend(outline_evaluation(stage, order));
    }
    lines.push(Hooks(vec![Teardown]));
    let mut text = String::new();
    write_lines(&mut text, &lines, 0, annotate);
    text
}

/// The hook's Rust signature in `Task`, or in `Callback` without its `task` parameter.
fn format_signature(hook: Hook) -> String {
    let row = hook.row();
    let mut tokens = row.signature.split_whitespace().collect::<Vec<_>>().join(" ");
    // `stringify!` separates the tokens with spaces.
    for (spaced, compact) in
        [(" :", ":"), (":: ", "::"), ("& ", "&"), (" <", "<"), ("< ", "<"), (" >", ">")]
    {
        tokens = tokens.replace(spaced, compact);
    }
    let declaration = tokens.split(['{', '=']).next().unwrap_or_default().trim();
    if row.kind == HookKind::Core {
        return format!("fn {hook}{declaration}");
    }
    let (parameters, output) = declaration.split_once(" -> ").unwrap_or((declaration, "()"));
    let mut text = format!("fn {hook}(&mut self, ");
    for parameter in parameters.trim_matches(['(', ')']).split_terminator(", ") {
        let _ = match parameter.split_once(": ").map(|(name, rest)| (name, rest.split_once(" as ")))
        {
            Some((name, Some((_, task_type)))) => write!(text, "{name}: &Self::{task_type}, "),
            _ => write!(text, "{parameter}, "),
        };
    }
    text + &format!("cx: &mut Context) -> Result<{output}>")
}

/// The hook reference, as Markdown.
pub fn reference() -> String {
    let mut text = String::from(
        "# Hook reference\n\n\
         Generated from the hook table: `UPDATE_DOCS=1 cargo x test hook_reference` rewrites it.\n\
         [Hooks](hooks.md) explains how to use them.\n\n\
         An *event* is called on the data module, the callbacks and the task, in that order. A \
         *choice* is called\non the data module, else the task, else the default implementation. A \
         *core* hook cannot be skipped.\n\n\
         The signatures are those of `Task` and `DataModule`. In a `Callback`, an event takes \
         `task: &mut dyn Module`\nafter `&mut self`, and its batches and predictions are \
         `&dyn Batch`.\n\n\
         | Hook | Kind | Receivers | Description |\n| --- | --- | --- | --- |\n",
    );
    for hook in Hook::ALL {
        let (row, signature) = (hook.row(), format_signature(*hook));
        let receivers: Vec<_> = row.receivers.into_iter().filter(|name| *name != "_").collect();
        let (kind, receivers) = (format!("{:?}", row.kind).to_lowercase(), receivers.join(", "));
        let _ = writeln!(text, "| `{signature}` | {kind} | {receivers} |{} |", row.doc);
    }
    for stage in Stage::ALL {
        let outline = format_outline(stage, &HookOrder::DEFAULT, &|_| String::new());
        let _ = write!(text, "\n## The order in `{stage}`\n\n```text\n{outline}```\n");
    }
    text += "\n## Lightning's names that are not hooks here\n\n| Name | Instead |\n| --- | --- |\n";
    for (old, advice) in RETIRED {
        let _ = writeln!(text, "| `{old}` | {advice} |");
    }
    text
}
