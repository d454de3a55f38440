//! The rows that a model was trained on, kept in its checkpoints so that none is scored as held out.

use fulmen::Result;
use fulmen::prelude::{State, Tensor};

const STATE_KEY: &str = "row_history";

/// A sorted multiset of row hashes, truncated to 32 bits to keep checkpoints small.
#[derive(Clone, Debug, Default)]
pub(super) struct RowSet(Vec<i32>);

impl RowSet {
    pub fn with_rows(&self, hashes: impl Iterator<Item = u64>) -> Self {
        let mut all = self.0.clone();
        all.extend(hashes.map(|hash| hash as i32));
        all.sort_unstable();
        Self(all)
    }

    pub fn contains(&self, hash: u64) -> bool {
        self.0.binary_search(&(hash as i32)).is_ok()
    }

    /// Whether more of `hashes` are in the set than independent rows would be. Equal rows occur by
    /// chance in tables with few distinct values, at about the set's own rate of duplicates.
    pub fn overlaps(&self, hashes: &[u64]) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let duplicates = self.0.chunk_by(|a, b| a == b).map(<[_]>::len).filter(|count| *count > 1);
        let size_ratio = hashes.len() as f64 / self.0.len() as f64;
        let expected = (duplicates.sum::<usize>() + 1) as f64 * size_ratio;
        let std = (expected * (1.0 + 2.0 * size_ratio)).sqrt();
        hashes.iter().filter(|hash| self.contains(**hash)).count() as f64 > expected + 4.0 * std
    }

    /// Marks one row for each member of the set. Among equal rows, those last in `order` are marked.
    pub fn mark_rows(&self, hashes: &[u64], order: &[usize]) -> Vec<bool> {
        let (mut is_marked, mut used_counts) =
            (vec![false; hashes.len()], vec![0; self.0.len() + 1]);
        for &row in order.iter().rev() {
            let hash = hashes[row] as i32;
            let first = self.0.partition_point(|member| *member < hash);
            is_marked[row] = self.0.get(first + used_counts[first]) == Some(&hash);
            used_counts[first] += usize::from(is_marked[row]);
        }
        is_marked
    }

    fn save(&self, state: &mut State, key: &str) {
        if !self.0.is_empty() {
            state.put_tensor(key, &Tensor::from_slice(&self.0));
        }
    }

    fn load(state: &State, key: &str) -> Result<Self> {
        Ok(Self(
            state.tensors().get(key).map(Vec::<i32>::try_from).transpose()?.unwrap_or_default(),
        ))
    }
}

/// An order-independent hash of all rows of a file.
pub(super) fn compute_digest(hashes: &[u64]) -> u64 {
    hashes.iter().fold(0, |sum, hash| sum.wrapping_add(*hash))
}

#[derive(Clone, Debug)]
pub(super) struct RowHistory {
    /// The rows that the run's `init_weights` were trained on. They determine the split.
    pub inherited: RowSet,
    /// The inherited rows and the run's training rows.
    pub trained: RowSet,
    /// The [`compute_digest`] of the training file.
    pub file_digest: u64,
}

impl RowHistory {
    pub fn save(&self, data_state: &mut State) -> Result<()> {
        let mut state = State::new();
        self.inherited.save(&mut state, "inherited");
        self.trained.save(&mut state, "trained");
        state.put("file_digest", &format!("{:016x}", self.file_digest))?;
        data_state.put_child(STATE_KEY, state);
        Ok(())
    }

    pub fn load(data_state: &State) -> Result<Option<Self>> {
        let state = data_state.child(STATE_KEY);
        if state.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            inherited: RowSet::load(&state, "inherited")?,
            trained: RowSet::load(&state, "trained")?,
            file_digest: u64::from_str_radix(&state.get::<String>("file_digest")?, 16)?,
        }))
    }
}
