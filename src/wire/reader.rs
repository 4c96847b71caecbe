//! The protocol's primitive types.

/// Bytes that do not follow the protocol's grammar.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

impl Malformed {
    pub const OUT_OF_ORDER: Self = Self("a message's frames are out of order");
}

/// Marked cold, so that the compiler takes a successful read for the hot path and inlines there.
#[cold]
fn truncated() -> Malformed {
    Malformed("a field runs past the end of its frame")
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        let (taken, rest) = self.0.split_at_checked(len).ok_or_else(truncated)?;
        self.0 = rest;
        Ok(taken)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (taken, rest) = self.0.split_first_chunk().ok_or_else(truncated)?;
        self.0 = rest;
        Ok(*taken)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    #[inline]
    pub fn short_string(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.u8()?;
        self.take(len.into())
    }

    #[inline]
    pub fn long_string(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.array().map(u32::from_be_bytes)?;
        self.take(len as usize)
    }

    #[inline]
    pub fn finish(self) -> Result<(), Malformed> {
        if self.0.is_empty() {
            return Ok(());
        }
        std::hint::cold_path();
        Err(Malformed("bytes follow the last field of a frame"))
    }
}

/// Callers refuse longer text before it gets here: a wrong length would corrupt a shared connection.
#[inline(always)]
pub(super) fn short_length(text: &[u8]) -> u8 {
    text.len().try_into().expect("a short string has at most 255 bytes")
}

#[inline(always)]
pub(super) fn put_short_string(out: &mut Vec<u8>, text: &[u8]) {
    out.push(short_length(text));
    out.extend_from_slice(text);
}

/// Appends what `fill` writes, behind its 32-bit length.
#[inline(always)]
pub(super) fn put_sized<T>(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    out.extend_from_slice(&[0; 4]);
    let start = out.len();
    let filled = fill(out);
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_be_bytes());
    filled
}
