//! The instructions for products of narrow numbers.

use super::InstructionSet;
use crate::platform;

/// What a processor has for int8 and bf16, beyond its [`InstructionSet`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extension {
    /// AMX for int8 and bf16, and all of the next.
    Amx,
    /// AVX-512 BF16, and VNNI.
    Bf16,
    /// AVX-512 VNNI, or AVX-VNNI beside AVX2.
    Vnni,
    /// Arm's dot product.
    DotProd,
    None,
}

impl Extension {
    /// The fastest comes first.
    pub const ALL: [Self; 5] = [Self::Amx, Self::Bf16, Self::Vnni, Self::DotProd, Self::None];

    /// Whether any processor has both.
    pub fn extends(self, set: InstructionSet) -> bool {
        use InstructionSet::{Avx2, Avx512, Neon};
        matches!(
            (self, set),
            (Self::Amx | Self::Bf16, Avx512) | (Self::Vnni, Avx512 | Avx2) | (Self::DotProd, Neon) | (Self::None, _)
        )
    }

    /// For AMX it asks the system's permission, which enlarges the process's signal frames.
    pub fn is_available(self, set: InstructionSet) -> bool {
        let is_detected = || match self {
            #[cfg(target_arch = "x86_64")]
            Self::Vnni if set == InstructionSet::Avx2 => is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Vnni => is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Bf16 => Self::Vnni.is_available(set) && is_x86_feature_detected!("avx512bf16"),
            #[cfg(target_arch = "aarch64")]
            Self::DotProd => std::arch::is_aarch64_feature_detected!("dotprod"),
            Self::Amx => Self::Bf16.is_available(set) && platform::enable_amx(),
            _ => self == Self::None,
        };
        self.extends(set) && set.is_available() && is_detected()
    }

    /// The fastest that this processor has.
    pub fn best(set: InstructionSet) -> Self {
        Self::ALL.into_iter().find(|extension| extension.is_available(set)).unwrap_or(Self::None)
    }

    pub fn has_bf16(self) -> bool {
        matches!(self, Self::Amx | Self::Bf16)
    }
}
