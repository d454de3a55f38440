//! Keeps training samples out of evaluation, by hashes of their contents.

use fulmen::data::permutation;
use fulmen::{Result, State, Tensor};
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::IntoBytes;

/// Bounds the size of a [`Sketch`], and so what it adds to a checkpoint.
const SKETCH_CAPACITY: usize = 1 << 14;
/// Published datasets repeat a few training samples in their test sets.
const TOLERATED_OVERLAP: f64 = 0.01;

/// The hash of each sample's input, in dataset order.
#[derive(Default)]
pub(super) struct SampleHashes {
    pub train: Vec<u64>,
    pub val: Vec<u64>,
    pub test: Vec<u64>,
    /// For text, whose samples depend on where the windows start: the hashes of all chunks of the
    /// training file.
    pub train_chunks: Option<Vec<u64>>,
}

impl SampleHashes {
    /// Identifies the contents of the training and validation data.
    pub fn compute_fingerprint(&self) -> u64 {
        xxh3_64([&self.train, &self.val].map(|hashes| xxh3_64(hashes.as_bytes())).as_bytes())
    }
}

/// A bottom-k sketch of a set of samples: its smallest hashes, in ascending order.
#[derive(Clone, Default)]
pub(super) struct Sketch {
    hashes: Vec<u64>,
    /// The estimated probability that an independent sample equals one of the set. It is high for
    /// data with few distinct values, where equal samples are no evidence of a leak.
    collision_probability: f64,
}

impl Sketch {
    fn new(samples: &[u64], mut hashes: Vec<u64>) -> Self {
        hashes.sort_unstable();
        let is_duplicate = |hash: &&u64| {
            hashes.get(hashes.partition_point(|other| other < *hash) + 1) == Some(*hash)
        };
        let duplicate_count = samples.iter().filter(is_duplicate).count();
        let collision_probability = (duplicate_count + 1) as f64 / (samples.len() + 2) as f64;
        Self::from_sorted(hashes, collision_probability)
    }

    fn from_sorted(mut hashes: Vec<u64>, collision_probability: f64) -> Self {
        hashes.dedup();
        hashes.truncate(SKETCH_CAPACITY);
        hashes.shrink_to_fit();
        Self { hashes, collision_probability }
    }

    fn union(&self, other: &Self) -> Self {
        let mut hashes = [&self.hashes[..], &other.hashes[..]].concat();
        hashes.sort_unstable();
        Self::from_sorted(hashes, self.collision_probability.max(other.collision_probability))
    }

    /// `None` if the hash is beyond the range that the sketch covers.
    fn contains(&self, hash: u64) -> Option<bool> {
        let index = self.hashes.binary_search(&hash);
        (index != Err(SKETCH_CAPACITY)).then_some(index.is_ok())
    }

    /// The fraction of `samples` that is in the set, and whether that exceeds what chance explains
    /// by more than four standard deviations.
    pub fn measure_overlap(&self, samples: &[u64]) -> (f64, bool) {
        let matches: Vec<bool> = samples.iter().filter_map(|hash| self.contains(*hash)).collect();
        let count = matches.len().max(1) as f64;
        let fraction = matches.iter().filter(|is_match| **is_match).count() as f64 / count;
        let chance = self.collision_probability;
        let limit = chance + 4.0 * (chance * (1.0 - chance) / count).sqrt() + TOLERATED_OVERLAP;
        // The normal approximation fails for a single match in a small set.
        (fraction, fraction > limit + 1.0 / count)
    }

    fn to_state(&self) -> Result<State> {
        let hashes: Vec<i64> = self.hashes.iter().map(|hash| hash.cast_signed()).collect();
        let mut state = State::new();
        state.put_tensor("hashes", &Tensor::f_from_slice(&hashes)?);
        state.put("collision_probability", &self.collision_probability)?;
        Ok(state)
    }

    fn from_state(state: &State) -> Result<Self> {
        let hashes = Vec::<i64>::try_from(state.tensor("hashes")?)?;
        Ok(Self {
            hashes: hashes.into_iter().map(i64::cast_unsigned).collect(),
            collision_probability: state.get("collision_probability")?,
        })
    }
}

/// The samples that a model has been trained on. Checkpoints store it.
#[derive(Clone, Default)]
pub(super) struct TrainingRecord {
    /// The training samples of the runs that the initial weights came from.
    inherited: Sketch,
    /// The training samples of this run.
    current: Sketch,
    /// Identifies this run's training samples, in order.
    fingerprint: u64,
}

impl TrainingRecord {
    pub fn all_samples(&self) -> Sketch {
        self.inherited.union(&self.current)
    }

    pub fn to_state(&self) -> Result<State> {
        let mut state = State::new();
        state.put_child("inherited", self.inherited.to_state()?);
        state.put_child("current", self.current.to_state()?);
        state.put("fingerprint", &self.fingerprint)?;
        Ok(state)
    }

    pub fn from_state(state: &State) -> Result<Self> {
        Ok(Self {
            inherited: Sketch::from_state(&state.child("inherited"))?,
            current: Sketch::from_state(&state.child("current"))?,
            fingerprint: state.get("fingerprint")?,
        })
    }
}

/// A partition of the training data into training and validation indices, each in ascending order.
pub(super) struct Partition {
    pub train: Vec<usize>,
    pub val: Vec<usize>,
    /// The initial weights were trained on every sample, so `val` is not held out.
    pub is_val_trained: bool,
}

impl Partition {
    /// Selects `val_count` of `sample_count` samples as `fulmen::data::random_split` does.
    pub fn random(sample_count: usize, val_count: usize, seed: u64) -> Self {
        Self::with_val(sample_count, permutation(sample_count, seed).into_iter().take(val_count))
    }

    fn with_val(sample_count: usize, val: impl Iterator<Item = usize>) -> Self {
        let mut is_val = vec![false; sample_count];
        val.for_each(|index| is_val[index] = true);
        let (val, train) = (0..sample_count).partition(|index| is_val[*index]);
        Self { train, val, is_val_trained: false }
    }

    /// Like [`Self::random`], but selects only samples that are not in `trained`, and at most half
    /// of those, so that added samples are also trained on.
    fn excluding(trained: &Sketch, hashes: &[u64], val_count: usize, seed: u64) -> Self {
        let random = || Self::random(hashes.len(), val_count, seed);
        if val_count == 0 || !trained.measure_overlap(hashes).1 {
            return random();
        }
        let mut untrained = permutation(hashes.len(), seed);
        untrained.retain(|index| trained.contains(hashes[*index]) == Some(false));
        if untrained.is_empty() {
            return Self { is_val_trained: true, ..random() };
        }
        untrained.truncate(val_count.min(untrained.len().div_ceil(2)));
        Self::with_val(hashes.len(), untrained.into_iter())
    }

    /// Reproduces the partition of the run that wrote `saved` if the data and the options are the
    /// same. Otherwise makes one whose validation samples that run has not been trained on.
    pub fn continuing(
        saved: Option<&TrainingRecord>,
        hashes: &SampleHashes,
        val_count: usize,
        seed: u64,
    ) -> (Self, TrainingRecord) {
        let partition_after = |inherited: Sketch| {
            let partition = Self::excluding(&inherited, &hashes.train, val_count, seed);
            let samples: Vec<u64> = partition.train.iter().map(|i| hashes.train[*i]).collect();
            let contents = hashes.train_chunks.as_ref().unwrap_or(&samples).clone();
            let (current, fingerprint) =
                (Sketch::new(&samples, contents), xxh3_64(samples.as_bytes()));
            (partition, TrainingRecord { inherited, current, fingerprint })
        };
        let same = partition_after(saved.map(|saved| saved.inherited.clone()).unwrap_or_default());
        match saved.filter(|saved| saved.fingerprint != same.1.fingerprint) {
            Some(saved) => partition_after(saved.all_samples()),
            None => same,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash_range(range: std::ops::Range<u64>) -> Vec<u64> {
        range.map(|value| xxh3_64(value.as_bytes())).collect()
    }

    #[test]
    fn validation_excludes_the_training_samples_of_all_earlier_runs() {
        // The second size exceeds the sketch's capacity.
        for size in [200, 20_000] {
            let (mut saved, mut trained) = (None, std::collections::BTreeSet::new());
            for run in 0..3 {
                let train = hash_range(0..size + run * size / 10);
                let hashes = SampleHashes { train, ..Default::default() };
                let val_count = hashes.train.len() / 10;
                let (partition, record) =
                    Partition::continuing(saved.as_ref(), &hashes, val_count, run);
                assert!(partition.val.len() > val_count / 2 && !partition.is_val_trained);
                trained.extend(partition.train.iter().copied());
                assert!(partition.val.iter().all(|index| !trained.contains(index)));

                saved = Some(TrainingRecord::from_state(&record.to_state().unwrap()).unwrap());
                let resumed = Partition::continuing(saved.as_ref(), &hashes, val_count, run).0;
                assert_eq!(resumed.val, partition.val);
            }
        }
    }

    #[test]
    fn overlap_is_significant_only_above_chance() {
        let distinct = hash_range(0..1000);
        let sketch = Sketch::new(&distinct, distinct.clone());
        assert_eq!(sketch.measure_overlap(&hash_range(900..1100)), (0.5, true));
        assert_eq!(sketch.measure_overlap(&hash_range(999..1199)), (0.005, false));
        let discrete = hash_range(0..10).repeat(100);
        let sketch = Sketch::new(&discrete, discrete.clone());
        assert_eq!(sketch.measure_overlap(&hash_range(0..10).repeat(20)), (1.0, false));
    }
}
