//! The bound on resident memory that docs/performance.md gives.

pub const MIB: usize = 1 << 20;

pub fn formula(rules: usize, max_buffered_bytes: usize, connections: usize) -> usize {
    24 * MIB + rules + max_buffered_bytes * 3 / 2 + connections * (64 << 10)
}

/// The term for rules at its highest, while new ones are loaded beside the old.
pub fn rules_in_a_reload(bindings: usize, tenants: usize) -> usize {
    let (kept, loading) = (0.4, 2.4);
    (((kept + loading) * bindings as f64) as usize + 2 * tenants) << 10
}
