//! Random numbers: a generator for the host, and a counter-based draw that every backend computes alike.

use std::hash::{BuildHasher, RandomState};

const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}

fn unit_interval(bits: u64) -> f32 {
    (bits >> 40) as f32 / (1 << 24) as f32
}

/// The number in [0, 1) at `index` of a stream. It does not depend on the order in which indices are visited.
#[inline]
pub fn uniform_at(key: u64, stream: u32, index: u32) -> f32 {
    let counter = (u64::from(stream) << 32) | u64::from(index);
    unit_interval(mix(key.wrapping_add(counter.wrapping_mul(GOLDEN_GAMMA))))
}

/// A key as the two elements of a blob. They are bit patterns, not numbers.
pub fn key_to_elements(key: u64) -> [f32; 2] {
    [f32::from_bits(key as u32), f32::from_bits((key >> 32) as u32)]
}

/// The inverse of [`key_to_elements`].
pub fn key_from_elements(elements: &[f32]) -> u64 {
    u64::from(elements[0].to_bits()) | (u64::from(elements[1].to_bits()) << 32)
}

/// A SplitMix64 generator. Its sequence is ours to keep: one seed gives one result in every release.
#[derive(Clone, Debug)]
pub struct Rng {
    state: u64,
}

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self { state: mix(seed) }
    }

    /// A generator that differs from run to run.
    pub fn from_entropy() -> Self {
        Self::new(RandomState::new().hash_one(std::time::SystemTime::now()))
    }

    /// The generator as it is after so many draws.
    pub(crate) fn after(self, draws: u64) -> Self {
        Self { state: self.state.wrapping_add(draws.wrapping_mul(GOLDEN_GAMMA)) }
    }

    pub fn next_u64(&mut self) -> u64 {
        self.state = self.state.wrapping_add(GOLDEN_GAMMA);
        mix(self.state)
    }

    /// A whole number below `limit`, or 0 when `limit` is 0.
    pub fn below(&mut self, limit: usize) -> usize {
        ((u128::from(self.next_u64()) * limit as u128) >> 64) as usize
    }

    /// A number in [0, 1).
    pub fn uniform(&mut self) -> f32 {
        unit_interval(self.next_u64())
    }

    /// A standard normal number, by Marsaglia's polar method.
    pub fn normal(&mut self) -> f32 {
        loop {
            let bits = self.next_u64();
            let (x, y) = (2.0 * unit_interval(bits) - 1.0, 2.0 * unit_interval(bits << 32) - 1.0);
            let radius = x * x + y * y;
            if radius > 0.0 && radius < 1.0 {
                return x * (-2.0 * radius.ln() / radius).sqrt();
            }
        }
    }
}
