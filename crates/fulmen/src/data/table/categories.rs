//! Counting and lookup of categories under their normalized names.

use super::column::Column;
use super::frame::Frame;
use std::collections::HashMap;
use unicode_normalization::UnicodeNormalization;

/// Names up to this length, such as `a` and `A`, are case-sensitive by default.
const MAX_CASE_SENSITIVE_CHARS: usize = 2;

/// Normalizes Unicode form, whitespace, a trailing period and, depending on `ignore_case`, case.
pub(super) fn normalize_name(name: &str, ignore_case: Option<bool>) -> String {
    let name = name.nfkc().collect::<String>().split_whitespace().collect::<Vec<_>>().join(" ");
    let name = name.strip_suffix('.').filter(|stem| !stem.is_empty()).unwrap_or(&name);
    match ignore_case.unwrap_or(name.chars().count() > MAX_CASE_SENSITIVE_CHARS) {
        true => name.to_lowercase(),
        false => name.to_owned(),
    }
}

pub(super) struct Category {
    /// The most frequent spelling.
    pub name: String,
    pub row_count: usize,
    pub other_spellings: Vec<String>,
}

/// The categories of `rows` in order of first occurrence, or `None` above `max_spellings`.
pub(super) fn count_categories(
    frame: &Frame,
    column: &Column,
    rows: impl Iterator<Item = usize>,
    max_spellings: usize,
    ignore_case: bool,
) -> Option<Vec<Category>> {
    let (mut spelling_indices, mut spellings) = (HashMap::new(), Vec::new());
    for row in rows {
        let index =
            *spelling_indices.entry(frame.get_label(column, row)).or_insert_with_key(|label| {
                let spelling =
                    if frame.is_missing_label(column, label) { "" } else { label.as_ref() };
                spellings.push((spelling.to_owned(), 0));
                spellings.len() - 1
            });
        spellings[index].1 += 1;
        if spellings.len() > max_spellings {
            return None;
        }
    }
    let (mut group_indices, mut groups) = (HashMap::new(), Vec::new());
    for spelling in spellings {
        let key = normalize_name(&spelling.0, Some(ignore_case));
        let index = *group_indices.entry(key).or_insert(groups.len());
        groups.resize_with(groups.len().max(index + 1), Vec::new);
        groups[index].push(spelling);
    }
    let merge_group = |mut group: Vec<(String, usize)>| {
        group.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let (mut names, counts): (Vec<_>, Vec<usize>) = group.into_iter().unzip();
        names.dedup();
        Category { name: names.remove(0), row_count: counts.iter().sum(), other_spellings: names }
    };
    Some(groups.into_iter().map(merge_group).collect())
}

/// Each row's index in `names`, or `None` for an unknown category.
pub(super) fn find_indices(
    frame: &Frame,
    column: &Column,
    names: &[String],
    ignore_case: Option<bool>,
) -> Vec<Option<usize>> {
    let indices: HashMap<String, usize> =
        names.iter().map(|name| normalize_name(name, ignore_case)).zip(0..).collect();
    let mut cache = HashMap::new();
    let find_index = |row| {
        *cache.entry(frame.get_label(column, row)).or_insert_with_key(|label| {
            let missing_index = indices.get("").filter(|_| frame.is_missing_label(column, label));
            indices.get(&normalize_name(label, ignore_case)).or(missing_index).copied()
        })
    };
    (0..frame.row_count()).map(find_index).collect()
}
