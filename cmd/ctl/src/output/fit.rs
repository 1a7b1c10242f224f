//! Fitting a table to a terminal, so that no row wraps.
//!
//! `comfy-table` can wrap or cut cells. It cannot drop the columns that say least, which is done here.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

pub const GAP: usize = 2;
/// An id or a time is not cut, unless the caller has named all that can go.
const LEAST: usize = 26;

/// Cuts the widest columns, and if that is not enough drops some: those that are empty, then the `spare`
/// ones in their order, and then from the right. The first row is the header. Returns whether anything is lost.
pub fn fit(rows: &mut [Vec<String>], width: usize, spare: &[&str]) -> bool {
    let mut is_lossy = false;
    let mut widths = column_widths(rows);
    let need = |widths: &[usize], most: usize| {
        widths.iter().map(|one| *one.min(&most) + GAP).sum::<usize>().saturating_sub(GAP)
    };
    while widths.len() > 1 && need(&widths, usize::MAX) > width {
        let is_empty =
            |column: &usize| rows.len() > 1 && rows[1..].iter().all(|row| row[*column] == "-");
        let column = match (1..widths.len()).rfind(is_empty) {
            Some(empty) => empty,
            None if need(&widths, LEAST) <= width => break,
            None => {
                is_lossy = true;
                let place = |name: &&str| rows[0].iter().position(|title| title == name);
                match spare.iter().find_map(place) {
                    Some(column) => column,
                    None if !spare.is_empty() && need(&widths, LEAST / 2) <= width => break,
                    None => widths.len() - 1,
                }
            }
        };
        widths.remove(column);
        rows.iter_mut().for_each(|row| drop(row.remove(column)));
    }
    let most = (1..=width).rfind(|most| need(&widths, *most) <= width).unwrap_or(1);
    for cell in rows.iter_mut().flatten().filter(|cell| cell.width() > most) {
        (*cell, is_lossy) = (cut(cell, most), true);
    }
    is_lossy
}

pub fn column_widths(rows: &[Vec<String>]) -> Vec<usize> {
    let widest =
        |column| rows.iter().map(|row: &Vec<String>| String::as_str(&row[column]).width()).max();
    (0..rows.first().map_or(0, Vec::len)).filter_map(widest).collect()
}

fn cut(text: &str, width: usize) -> String {
    let mut used = 1;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= width
    };
    text.chars().take_while(fits).chain(['…']).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(width: usize) -> (Vec<String>, bool) {
        let row = ["a", "-", "spare", &"火".repeat(30)];
        let mut rows =
            [["NAME", "EMPTY", "SPARE", "WHY"], row].map(|row| row.map(String::from).to_vec());
        let is_lossy = fit(&mut rows, width, &["SPARE"]);
        assert!(column_widths(&rows).iter().map(|one| one + GAP).sum::<usize>() <= width + GAP);
        (rows[0].clone(), is_lossy)
    }

    #[test]
    fn what_says_least_goes_first_and_every_width_is_kept() {
        assert_eq!(fitted(80), (["NAME", "EMPTY", "SPARE", "WHY"].map(String::from).into(), false));
        assert_eq!(fitted(79), (["NAME", "SPARE", "WHY"].map(String::from).into(), false));
        assert_eq!(fitted(40), (["NAME", "SPARE", "WHY"].map(String::from).into(), true));
        assert_eq!([fitted(35).0, fitted(20).0], [["NAME", "WHY"]; 2]);
        (1..35).for_each(|width| assert_eq!(fitted(width).0[0].chars().count(), width.min(4)));
    }
}
