//! Macros that wrap the intrinsics of an instruction set.

/// Methods whose bodies are intrinsics.
macro_rules! intrinsics {
    ($($($word:ident)+ ($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        $($word)+($($parameters)*) $(-> $result)? {
            // SAFETY: the processor has the instructions wherever the type is used. The caller vouches for memory.
            unsafe { $body }
        }
    )*};
}

macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl $operator for $vector {
            type Output = Self;

            intrinsics!(fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) });
        }
    )*};
}

pub(super) use {intrinsics, operators};
