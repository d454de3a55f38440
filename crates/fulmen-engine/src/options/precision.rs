//! The floating-point types of a run.

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

/// The dtype in which a run stores its weights, and the dtype in which it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum Precision {
    /// Single precision. Weights and batches are not converted.
    #[serde(rename = "32-true", alias = "32")]
    True32,
    /// Weights and batches become double precision.
    #[serde(rename = "64-true", alias = "64")]
    True64,
    /// Weights stay single precision, and steps run under bfloat16 autocast.
    #[serde(rename = "bf16-mixed", alias = "bf16")]
    MixedBf16,
    /// Weights stay single precision, steps run under float16 autocast, and the loss is scaled.
    #[serde(rename = "16-mixed", alias = "16")]
    Mixed16,
    /// Weights, optimizer state and batches become bfloat16.
    #[serde(rename = "bf16-true")]
    TrueBf16,
}

impl Precision {
    /// Also accepts Lightning's bit counts, such as `precision: 16`.
    pub(super) fn deserialize_name_or_bits<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Self, D::Error> {
        let name = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::Number(bits) => bits.to_string().into(),
            name => name,
        };
        Self::deserialize(name).map_err(D::Error::custom)
    }
}
