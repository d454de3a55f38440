//! Groups tensors into buckets for collectives, and splits them into shards.

use crate::{Result, Tensor};
use fulmen_engine::distributed::{World, split_range};

/// The default `bucket_cap_mb` of PyTorch's DDP.
pub(crate) const BUCKET_BYTES: usize = 25 << 20;

/// Splits `items` into consecutive buckets of one dtype and about `max_bytes` each.
pub(crate) fn split_into_buckets<T>(
    items: impl Iterator<Item = T>,
    tensor: impl Fn(&T) -> &Tensor,
    max_bytes: usize,
) -> Vec<Vec<T>> {
    let (mut buckets, mut open_kind, mut open_bytes) = (Vec::<Vec<T>>::new(), None, 0);
    for item in items {
        let kind = tensor(&item).kind();
        let bytes = tensor(&item).numel() * kind.elt_size_in_bytes();
        match buckets.last_mut().filter(|_| open_kind == Some(kind) && open_bytes < max_bytes) {
            Some(bucket) => {
                bucket.push(item);
                open_bytes += bytes;
            }
            None => {
                buckets.push(vec![item]);
                (open_kind, open_bytes) = (Some(kind), bytes);
            }
        }
    }
    buckets
}

/// A tensor with fewer rows than there are ranks is replicated.
pub(crate) fn is_sharded(tensor: &Tensor, world: World) -> bool {
    tensor.size().first().is_some_and(|rows| *rows as usize >= world.size)
}

/// A view of the rows that belong to `world.rank`.
pub(crate) fn select_local_rows(tensor: &Tensor, world: World) -> Result<Tensor> {
    if !is_sharded(tensor, world) {
        return Ok(tensor.f_detach()?);
    }
    let rows = split_range(tensor.size()[0] as usize, world.size, world.rank);
    Ok(tensor.f_detach()?.f_narrow(0, rows.start as i64, rows.len() as i64)?)
}
