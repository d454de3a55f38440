//! Locates the source of the first NaN or infinity.

use crate::nn::{ModuleExt, State};
use crate::probes::capture::all_finite;
use crate::probes::firing::format_module_path;
use crate::probes::probe::{load_value, save_value};
use crate::probes::{Capture, Direction, Firing, ProbeFn};
use crate::{Context, Result};

/// Reports once per run, because non-finite values propagate to subsequent modules.
#[derive(Default)]
pub(super) struct FirstNonFinite {
    has_reported: bool,
}

impl ProbeFn for FirstNonFinite {
    fn capture(&self) -> Capture {
        Capture::NonFinite
    }

    fn fire(&mut self, firing: &Firing, cx: &mut Context) -> Result<()> {
        if std::mem::replace(&mut self.has_reported, true) {
            return Ok(());
        }
        let (quantity, incoming) = match firing.direction {
            Direction::Forward => ("value", firing.inputs),
            _ => ("gradient", firing.outputs),
        };
        let mut non_finite_weights = Vec::new();
        for (name, weight) in firing.module.weights() {
            if !fulmen_sys::ops::all_finite(&weight)? {
                non_finite_weights.push(format!("`{name}`"));
            }
        }
        let cause = if !all_finite(incoming.iter().flatten())? {
            "Its input is already non-finite, so the cause is in the data or in code that is not probed"
                .to_owned()
        } else if !non_finite_weights.is_empty() {
            format!(
                "Its input is finite, but these weights are not: {}",
                non_finite_weights.join(", ")
            )
        } else {
            "Its input and its weights are finite, so its own computation is the cause".to_owned()
        };
        let (module, type_name, position) =
            (format_module_path(firing.path), firing.module.type_name(), cx.format_position());
        let report = format!(
            "The first NaN or infinite {quantity} is at {module} ({type_name}){position}. {cause}."
        );
        cx.log_text(&firing.name(), format!("{report}\n"))?;
        cx.notice(report);
        Ok(())
    }

    fn state_dict(&self) -> Result<State> {
        save_value(&self.has_reported)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        load_value(state).map(|has_reported| self.has_reported = has_reported)
    }
}
