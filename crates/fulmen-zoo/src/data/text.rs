//! A text file as a sequence of tokens.

use std::fs::File;
use std::io::Read;
use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use fulmen::cli::AbsolutePath;
use fulmen::data::{Dataset, Sample, check_memory};
use fulmen::pretrained::{Pretrained, Tokenizer};
use fulmen::{Result, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};
use zerocopy::{Immutable, IntoBytes};

use super::leakage::SampleHashes;
use super::{InputForm, Inputs, Loading, Pairs, Source, Splits};
use crate::error::config_error;
use crate::formats::allocate_array;
use crate::shapes::{Shapes, Target, get_reader_version};

/// The memory that tokenization needs per byte of text, at least: two copies of the token ids.
const TOKENIZER_BYTES_PER_BYTE: u64 = 2;

/// A UTF-8 text file, as bytes or a tokenizer's tokens. It is divided into windows that do not
/// overlap, and the target of each token is the next token.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Text {
    /// The text file to train and validate on.
    #[schemars(extend("x-may-change" = true))]
    pub path: AbsolutePath,
    /// The text file to test on.
    #[serde(default)]
    #[schemars(extend("x-may-change" = true))]
    pub test_path: Option<AbsolutePath>,
    /// Tokens per window.
    #[serde(default = "default_context")]
    pub context: NonZeroU32,
    /// A tokenizer.json, its directory, or a model on the Hugging Face Hub such as
    /// distilbert/distilgpt2. By default, each byte is a token.
    #[serde(default)]
    pub tokenizer: Option<Pretrained>,
    /// Batching and validation.
    #[serde(flatten)]
    pub loading: Loading,
    /// The `data_info` of the checkpoint's model.
    #[serde(skip)]
    trained_on: Option<Shapes>,
}

fn default_context() -> NonZeroU32 {
    const { NonZeroU32::new(64).unwrap() }
}

impl Text {
    /// The text in this file, with the default options.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        Ok(serde_json::from_value(serde_json::json!({ "path": AbsolutePath::new(path)? }))?)
    }

    /// Prefers the checkpoint's copy, which needs neither the network nor the original file.
    fn load_tokenizer(&self) -> Result<Option<Tokenizer>> {
        let saved = self.trained_on.as_ref().map(|shapes| shapes.tokenizer.as_ref());
        let tokenizer = match (&self.tokenizer, saved.flatten()) {
            (Some(source), Some((origin, json))) if source.to_string() == *origin => {
                Some(Tokenizer::from_json(json)?)
            }
            (source, _) => source.as_ref().map(Tokenizer::load).transpose()?,
        };
        if let Some(saved) = saved
            && saved.map(|(_, json)| &json[..]) != tokenizer.as_ref().map(Tokenizer::json)
        {
            let origin = saved.map_or("none", |(origin, _)| origin);
            return Err(config_error(format!(
                "`data.tokenizer` is not the one that the model was trained with: {origin}"
            )));
        }
        Ok(tokenizer)
    }

    /// With a `target_offset` of 0 the targets equal the inputs, and the last token can end a window.
    fn tokenize_file(
        &self,
        path: &Path,
        bytes: Vec<u8>,
        target_offset: usize,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<TokenizedFile> {
        let context = self.context.get() as usize;
        let fingerprint = xxh3_64_with_seed(&bytes, context as u64);
        let Some(tokenizer) = tokenizer else {
            return Windows { tokens: bytes, context, target_offset, fingerprint }.finish(path);
        };
        let encode = || {
            check_memory(bytes.len() as u64 * TOKENIZER_BYTES_PER_BYTE)?;
            tokenizer.encode(str::from_utf8(&bytes)?)
        };
        let tokens = encode().with_context(|| format!("cannot tokenize {}", path.display()))?;
        Windows { tokens, context, target_offset, fingerprint }.finish(path)
    }
}

/// Removes a byte order mark, decodes UTF-16 that has one, and converts line endings to LF, so that
/// the tokens do not depend on the platform that saved the file.
fn read_text(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let file = File::open(path)?;
        let (mut bytes, _) = allocate_array(&[file.metadata()?.len() as usize])?;
        let mut decoder =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        decoder.read_to_end(&mut bytes)?;
        anyhow::Ok(bytes)
    };
    let mut bytes = read().with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!bytes.is_empty(), "{} is empty", path.display());
    let mut previous = 0;
    bytes.retain_mut(|byte| {
        let ends_crlf = [std::mem::replace(&mut previous, *byte), *byte] == *b"\r\n";
        if *byte == b'\r' {
            *byte = b'\n';
        }
        !ends_crlf
    });
    Ok(bytes)
}

/// NUL is valid UTF-8, but indicates UTF-16 without a byte order mark, or a binary file.
fn check_utf8(path: &Path, bytes: &[u8]) -> Result<()> {
    let offset = match str::from_utf8(bytes) {
        Ok(text) => text.find('\0'),
        Err(error) => Some(error.valid_up_to()),
    };
    let Some(offset) = offset else { return Ok(()) };
    let line = 1 + bytes[..offset].iter().filter(|byte| **byte == b'\n').count();
    bail!(
        "{} is not UTF-8 text: line {line} has the byte {:#04x}. Decompress it if it is compressed, \
         or convert it, for example with `iconv -f WINDOWS-1252 -t UTF-8`",
        path.display(),
        bytes[offset]
    )
}

impl Source for Text {
    const NAME: &'static str = "Text";
    const TEST_SET: &'static str = "pass --data.test_path";

    fn loading(&self) -> &Loading {
        &self.loading
    }

    fn read(&self) -> Result<Splits> {
        let tokenizer = self.load_tokenizer()?;
        let vocabulary_size = tokenizer.as_ref().map_or(256, Tokenizer::vocabulary_size) as i64;
        let mut shapes =
            Shapes::new(vec![self.context.get().into()], Target::Tokens(vocabulary_size));
        let json = tokenizer.as_ref().map(|tokenizer| tokenizer.json().to_owned());
        shapes.tokenizer = self.tokenizer.as_ref().map(Pretrained::to_string).zip(json);
        shapes.reader_version = get_reader_version(self.trained_on.as_ref());

        let bytes = read_text(&self.path)?;
        let is_raw = match check_utf8(&self.path, &bytes) {
            Err(error) if shapes.reader_version > 0 => return Err(error),
            result => result.is_err(),
        };
        let train = self.tokenize_file(&self.path, bytes, 1, tokenizer.as_ref())?;
        let read_test = |path: &Path| {
            let bytes = read_text(path)?;
            if !is_raw {
                check_utf8(path, &bytes)?;
            }
            self.tokenize_file(path, bytes, 1, tokenizer.as_ref())
        };
        let test = self.test_path.as_deref().map(read_test).transpose()?;
        let (test, test_hashes) = test.map(|test| (test.dataset, test.window_hashes)).unzip();
        let sample_hashes = Some(SampleHashes {
            train: train.window_hashes,
            val: Vec::new(),
            test: test_hashes.unwrap_or_default(),
            train_chunks: Some(train.chunk_hashes),
        });
        Ok(Splits { train: Some(train.dataset), test, sample_hashes, ..Splits::new(shapes) })
    }

    fn read_inputs(&self, path: &Path, _: Option<&InputForm>) -> Result<Inputs> {
        let bytes = read_text(path)?;
        check_utf8(path, &bytes)?;
        Ok(self.tokenize_file(path, bytes, 0, self.load_tokenizer()?.as_ref())?.dataset.into())
    }

    fn remember(&mut self, trained_on: Shapes) {
        self.trained_on = Some(trained_on);
    }
}

struct TokenizedFile {
    dataset: Pairs,
    /// For each window, the hash of the chunk that contains its middle token.
    window_hashes: Vec<u64>,
    chunk_hashes: Vec<u64>,
}

struct Windows<T> {
    tokens: Vec<T>,
    context: usize,
    target_offset: usize,
    fingerprint: u64,
}

impl<T: Copy + Into<i64> + IntoBytes + Immutable + Send + Sync + 'static> Windows<T> {
    /// Checks the length and hashes the tokens. Content-defined chunking gives a passage the same
    /// hashes at any offset in any file.
    fn finish(self, path: &Path) -> Result<TokenizedFile> {
        let (token_count, min_count) = (self.tokens.len(), self.context + self.target_offset);
        ensure!(
            token_count >= min_count,
            "{} has {token_count} tokens, but one sample needs {min_count}: lower `context`",
            path.display()
        );
        let (mut window_hashes, mut chunk_hashes) = (Vec::new(), Vec::new());
        let (window_count, mut start, mut rolling_hash) = (self.len(), 0, 0u64);
        for (end, token) in (1..).zip(&self.tokens) {
            // The shift removes a token after 16 steps; on average, every 32nd token ends a chunk.
            let token_hash =
                (Into::<i64>::into(*token) as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            rolling_hash = (rolling_hash << 4).wrapping_add(token_hash);
            if rolling_hash >> 59 == 0 || end == token_count {
                let hash = xxh3_64(self.tokens[start..end].as_bytes());
                let middles_before_end =
                    end.saturating_sub(self.context / 2).div_ceil(self.context);
                window_hashes.resize(middles_before_end.min(window_count), hash);
                chunk_hashes.push(hash);
                start = end;
            }
        }
        Ok(TokenizedFile { dataset: Arc::new(self), window_hashes, chunk_hashes })
    }
}

impl<T: Copy + Into<i64> + Send + Sync + 'static> Dataset for Windows<T> {
    type Batch = (Tensor, Tensor);

    fn len(&self) -> usize {
        (self.tokens.len() - self.target_offset) / self.context
    }

    fn fetch(&self, samples: &[Sample]) -> Result<Self::Batch> {
        let gather_tokens = |offset: usize| {
            let get_window = |sample: &Sample| {
                &self.tokens[sample.index * self.context + offset..][..self.context]
            };
            let tokens: Vec<i64> =
                samples.iter().flat_map(get_window).map(|&token| token.into()).collect();
            Tensor::from_slice(&tokens).view([-1, self.context as i64])
        };
        Ok((gather_tokens(0), gather_tokens(self.target_offset)))
    }

    fn fingerprint(&self) -> Option<u64> {
        Some(self.fingerprint)
    }
}
