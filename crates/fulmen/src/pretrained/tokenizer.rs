//! Tokenization with Hugging Face's `tokenizers`.

use std::fs;

use anyhow::{Context as _, anyhow};
use tokenizers::{DecodeOptions, EncodeOptions, Override};

use super::Pretrained;
use crate::Result;

/// The tokenizer that a `tokenizer.json` describes.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    json: String,
}

impl Tokenizer {
    /// The tokenizer's file name in a model's directory.
    pub const FILE: &str = "tokenizer.json";

    /// Reads a model's `tokenizer.json`, or the JSON file that `source` names.
    pub fn load(source: &Pretrained) -> Result<Self> {
        let json_path = source
            .as_file()
            .filter(|path| path.extension().is_some_and(|extension| extension == "json"));
        let path = json_path
            .map_or_else(|| source.require_file(Self::FILE), |path| Ok(path.to_owned()))?;
        let read = || Self::from_json(fs::read_to_string(&path)?.trim_start_matches('\u{feff}'));
        read().with_context(|| format!("cannot read the tokenizer {}", path.display()))
    }

    /// Parses the contents of a `tokenizer.json`.
    pub fn from_json(json: &str) -> Result<Self> {
        Ok(Self {
            inner: tokenizers::from_str(json).map_err(|error| anyhow!(error))?,
            json: json.to_owned(),
        })
    }

    /// The JSON that the tokenizer was parsed from.
    pub fn json(&self) -> &str {
        &self.json
    }

    /// The highest token id plus one, including added tokens.
    pub fn vocabulary_size(&self) -> usize {
        self.inner.get_vocab(true).map(|(_, token)| token as usize + 1).max().unwrap_or(0)
    }

    /// Encodes the whole text as token ids. It adds no special tokens, and ignores the padding and
    /// truncation settings of `tokenizer.json`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut options = EncodeOptions::default();
        options.add_special_tokens = false;
        (options.padding, options.truncation) = (Override::Off, Override::Off);
        let encodings = self.inner.encode(text, &options).wait().map_err(|error| anyhow!(error))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// Decodes token ids to text.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, &DecodeOptions::default()).map_err(|error| anyhow!(error))
    }
}
