//! Byte shuffles that stand in for the compress and expand instructions. An index of 128 picks no byte.

/// For each mask of eight lanes: the shuffle that packs the chosen ones of eight words.
pub const PACK: [[u8; 16]; 256] = shuffles(true);
/// For each mask of eight lanes: the shuffle that spreads packed words over the chosen ones of
/// eight states.
pub const SPREAD: [[u8; 32]; 256] = shuffles(false);

const fn shuffles<const N: usize>(pack: bool) -> [[u8; N]; 256] {
    let mut table = [[0x80; N]; 256];
    let mut cell = 0_usize;
    while cell < 256 * 8 {
        let (mask, lane) = (cell / 8, cell % 8);
        if mask >> lane & 1 == 1 {
            let rank = (mask % (1 << lane)).count_ones() as usize;
            let (from, to) = if pack { (lane, rank) } else { (rank, 2 * lane) };
            table[mask][2 * to] = 2 * from as u8;
            table[mask][2 * to + 1] = 2 * from as u8 + 1;
        }
        cell += 1;
    }
    table
}
