//! Gives the groups of a host their GPUs, so that no two have the same one unless they may share.
//!
//! Lists choose first, then the groups that want GPUs to themselves, then those that may share.

use super::groups::Group;
use super::{RankPlan, split};
use crate::gpu::Grant;
use crate::model::{BindRequest, Env, Error, GpuBind, GpuRequest, HostResources, Policy};

/// Fills in the GPUs of `plans`, which go by local rank. It may move the masks of a default binding.
pub(super) fn assign(
    request: &BindRequest,
    host: &HostResources,
    groups: &mut [Group<'_>],
    env: Env,
    plans: &mut [RankPlan],
) -> Result<(), Error> {
    let wishes = groups.iter_mut().filter(|group| !group.locals.is_empty());
    let mut wishes = Vec::from_iter(wishes.filter_map(|it| Some((it.request.gpus.clone()?, it))));
    let is_listed = |wanted: &GpuRequest| matches!(wanted.bind, GpuBind::Listed(_));
    wishes.sort_by_key(|(wanted, _)| (!is_listed(wanted), wanted.shared));

    let share = request.share.as_ref();
    let running = request.running.iter().flat_map(|rank| &rank.gpus);
    let mut taken = Vec::from_iter(running.cloned());
    for (wanted, group) in wishes {
        let (count, per_rank) = (group.locals.len(), wanted.per_rank.max(1) as usize);
        if !wanted.shared && !wanted.optional && !taken.is_empty() {
            // The refusal should count the GPUs of all programs.
            let one_each = GpuRequest {
                per_rank: 1,
                ..wanted.clone()
            };
            Grant::new(&one_each, share, host, taken.len() + count * per_rank, env)?;
        }
        let mut grant = match Grant::new(&wanted, share, host, count, env) {
            Err(_) if wanted.optional => continue,
            grant => grant?,
        };
        // A program that shares GPUs keeps off those of others. Spawned ranks spread out instead.
        let is_spawned = request.spawned_in.is_some();
        grant.keep_least_used(&taken, per_rank * if is_spawned { count } else { 1 });

        let masks = &mut group.masks;
        let mut picks = grant.nearest(masks);
        let may_move = group.request.policy == Policy::Auto && !wanted.optional;
        if may_move && grant.any_on_other_socket(masks, &picks) {
            // The default may move the ranks to where the GPUs are.
            let in_order = grant.nearest(&vec![None; count]);
            let regions: Vec<_> = in_order.iter().map(|gpus| grant.sockets(gpus[0])).collect();
            if let Some(moved) = split::within_regions(&group.usable.threads, &regions) {
                *masks = moved.into_iter().map(Some).collect();
                picks = grant.nearest(masks);
            }
        }
        for (&local, own) in group.locals.iter().zip(grant.assign(&picks)) {
            let plan = &mut plans[local];
            (plan.gpus, plan.gpu_ordinals, plan.env) = (own.names, own.ordinals, own.env);
            for gpu in &plan.gpus {
                if !taken.contains(gpu) {
                    taken.push(gpu.clone());
                }
            }
        }
    }
    Ok(())
}
