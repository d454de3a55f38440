//! Seed derivation. Every random number of a run is a function of the run's seed and a position,
//! so a resume needs no generator state.

use rand::SeedableRng;

/// The generator for random numbers outside the tensor library. Its methods come from
/// [`rand::RngExt`].
pub type Rng = rand::rngs::Xoshiro256PlusPlus;

/// Derives one seed from several numbers. Stored runs depend on its exact values.
#[inline]
pub fn mix<const N: usize>(parts: [u64; N]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(parts.map(u64::to_le_bytes).as_flattened())
}

/// Derives a seed from a name. Stored runs depend on its exact values.
#[inline]
pub fn hash_name(name: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(name.as_bytes())
}

/// A generator that is initialized on first use, because most hooks draw no random numbers.
#[derive(Default)]
pub(crate) struct LazyRng {
    seed: u64,
    rng: Option<Rng>,
}

impl LazyRng {
    #[inline]
    pub fn new(seed: u64) -> Self {
        Self { seed, rng: None }
    }

    pub fn get(&mut self) -> &mut Rng {
        self.rng.get_or_insert_with(|| Rng::seed_from_u64(self.seed))
    }
}
