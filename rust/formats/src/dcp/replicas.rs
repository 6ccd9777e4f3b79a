//! After a save without collectives, several ranks may each have saved a value under one name.

use std::collections::HashMap;

use super::item::Items;
use super::metadata::SavedValue;
use crate::Result;

/// Joins the ranks' values if they are shards or copies of one. Otherwise leaves them apart.
pub fn reconcile(
    items: &mut Items,
    name: &str,
    mut values: Vec<SavedValue>,
) -> Result<Vec<SavedValue>> {
    if values.len() > 1 && agree(items, name, &values)? {
        let others = values.split_off(1);
        if let SavedValue::Tensor { chunks, .. } = &mut values[0] {
            for other in others {
                if let SavedValue::Tensor { chunks: more, .. } = other {
                    chunks.extend(more);
                }
            }
        }
    }
    Ok(values)
}

fn agree(items: &mut Items, name: &str, values: &[SavedValue]) -> Result<bool> {
    let kind = |value: &SavedValue| match value {
        SavedValue::Tensor { dtype, shape, .. } => Some((*dtype, shape.clone())),
        SavedValue::Object(_) => None,
    };
    let mut copies = HashMap::new();
    for value in values {
        let places = match value {
            _ if kind(value) != kind(&values[0]) => return Ok(false),
            SavedValue::Tensor { chunks, .. } => chunks
                .iter()
                .map(|(region, place)| (&region[..], place))
                .collect(),
            SavedValue::Object(place) => vec![(&[][..], place)],
        };
        for (region, place) in places {
            if let Some(earlier) = copies.insert(region, place) {
                let mut fingerprint =
                    |place: &super::Place| items.locate(name, place.clone())?.fingerprint();
                if fingerprint(earlier)? != fingerprint(place)? {
                    return Ok(false);
                }
            }
        }
    }
    Ok(true)
}
