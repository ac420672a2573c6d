//! The steps before a world's first rank starts: point it to staged copies, plan its pinning,
//! open its output files, and wait for the launcher's [`Order::Go`].
//!
//! A step that may block on a GPU driver or a file server runs on a thread, so that the proxy keeps
//! serving its links and its other worlds. The launcher can cancel the world during any step.

use std::sync::Arc;

use rankrun_pinning::{CpuClaim, HostPlan};
use rankrun_process::threads;
use rankrun_tree::protocol::{HostError, Order, Report, Target, WorldSpec};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Start, interface};
use crate::output::{OutputPipe, Outputs};
use crate::ranks::environment::{self, UserEnvironments};
use crate::ranks::executable;
use crate::ranks::local_ranks::LocalRanks;
use crate::reporter::ReportSender;

/// A world whose ranks may start.
pub(super) struct Prepared<P: OutputPipe> {
    pub(super) local_ranks: LocalRanks,
    pub(super) environments: UserEnvironments,
    pub(super) plan: HostPlan,
    pub(super) cpu_claim: CpuClaim,
    pub(super) outputs: Outputs<P>,
    /// Orders that arrived meanwhile, such as the first chunk of standard input.
    pub(super) deferred_orders: Vec<Order>,
}

/// Returns `None` if the launcher cancels the world, or if it has no rank on this host.
pub(super) async fn run<P: OutputPipe>(
    start: &mut Start,
    is_staged: bool,
    orders: &mut UnboundedReceiver<Order>,
) -> Result<Option<Prepared<P>>, HostError> {
    let Start { spec, reporter, .. } = start;
    let Some(local_ranks) = LocalRanks::new(spec, reporter.host) else {
        return Ok(None);
    };
    let mut orders = EarlyOrders {
        orders,
        reporter,
        deferred: Vec::new(),
    };
    if is_staged {
        *spec = tokio::select! {
            biased;
            spec = crate::staging::redirect(spec.clone(), start.on_launchers_host) => spec?,
            false = orders.await_go() => return Ok(None),
        };
    }
    let environments = UserEnvironments::new(spec.clone(), start.on_launchers_host);

    let (plan, cpu_claim) = tokio::select! {
        biased;
        planned = plan(spec, &local_ranks, &environments, start.is_allocated) => planned?,
        false = orders.await_go() => return Ok(None),
    };

    let outputs = Outputs::new(spec.clone(), &local_ranks, reporter.clone());
    let mut outputs =
        outputs.map_err(|error| HostError::system("watch the ranks' output", error))?;
    let open_files = async {
        if spec.stdio.has_files {
            find_programs(spec, &local_ranks, &environments).await?;
        }
        outputs.open_files(&local_ranks).await
    };
    tokio::select! {
        biased;
        opened = open_files => opened?,
        false = orders.await_go() => return Ok(None),
    }

    reporter.send(Report::Prepared(reporter.host, Box::new(plan.clone())));
    if spec.hold && !orders.await_go().await {
        return Ok(None);
    }

    tokio::select! {
        biased;
        truncated = outputs.truncate_files() => truncated?,
        false = orders.await_go() => return Ok(None),
    }
    Ok(Some(Prepared {
        local_ranks,
        environments,
        plan,
        cpu_claim,
        outputs,
        deferred_orders: orders.deferred,
    }))
}

/// Receives a world's orders while it has no ranks to apply them to.
struct EarlyOrders<'a> {
    orders: &'a mut UnboundedReceiver<Order>,
    reporter: &'a ReportSender,
    deferred: Vec<Order>,
}

impl EarlyOrders<'_> {
    /// Returns `true` on [`Order::Go`], and `false` if the world is cancelled. Cancel-safe.
    async fn await_go(&mut self) -> bool {
        loop {
            match self.orders.recv().await {
                Some(Order::Go) => return true,
                Some(Order::End(_) | Order::Terminate(_)) | None => return false,
                Some(order) => {
                    if order == Order::Stop {
                        self.reporter.send(Report::Stopped);
                    }
                    self.deferred.push(order);
                }
            }
        }
    }
}

/// How this host would bind the ranks of `spec`, for a dry run. `None` if it has none.
pub(crate) async fn plan_only(
    spec: Arc<WorldSpec>,
    target: &Target,
) -> Result<Option<HostPlan>, HostError> {
    let Some(local_ranks) = LocalRanks::new(&spec, target.id) else {
        return Ok(None);
    };
    let environments = UserEnvironments::new(spec.clone(), target.local);
    let (plan, _) = plan(
        &spec,
        &local_ranks,
        &environments,
        target.host.node_id.is_some(),
    )
    .await?;
    Ok(Some(plan))
}

/// Plans the ranks' CPUs, memory and GPUs, in the environment of the host's first program. The
/// variables for `ifhn=` travel in the plan too.
async fn plan(
    spec: &Arc<WorldSpec>,
    local_ranks: &LocalRanks,
    environments: &UserEnvironments,
    is_allocated: bool,
) -> Result<(HostPlan, CpuClaim), HostError> {
    let request = local_ranks.pinning_request(spec);
    let interface = local_ranks
        .host_settings(spec)
        .and_then(|it| it.interface.clone());
    let ranks: Vec<_> = local_ranks.ranks.iter().map(|rank| rank.number).collect();
    let programs: Vec<_> = local_ranks.ranks.iter().map(|rank| rank.program).collect();
    let first = local_ranks.ranks[0].program as usize;
    if is_allocated {
        environment::require_gpu_grant(&request, environments.of_program(first))
            .map_err(|error| HostError::Pinning(error.to_string()))?;
    }

    let may_block =
        interface.is_some() || rankrun_pinning::planning_may_block(&request, ranks.len());
    let (spec, environments) = (spec.clone(), environments.clone());
    let plan = move || {
        let variable = |name: &str| environments.of_program(first).get_string(name);
        let plan = rankrun_pinning::plan_and_claim(&request, &ranks, &variable, &spec.world.name);
        let (mut plan, claim) = plan.map_err(|error| HostError::Pinning(error.to_string()))?;
        if let Some(name) = interface {
            let variables = interface::variables(&name)?;
            for (plan, &program) in plan.ranks.iter_mut().zip(&programs) {
                let own = environments.of_program(program as usize);
                let unset = variables.iter().filter(|(name, _)| own.get(name).is_none());
                plan.env
                    .extend(unset.map(|(name, value)| (name.to_string(), value.clone())));
            }
        }
        Ok((plan, claim))
    };
    match may_block {
        true => on_thread(plan).await,
        false => plan(),
    }
}

/// Fails if a program that has ranks here, or its working directory, is missing.
async fn find_programs(
    spec: &Arc<WorldSpec>,
    local_ranks: &LocalRanks,
    environments: &UserEnvironments,
) -> Result<(), HostError> {
    let (spec, environments) = (spec.clone(), environments.clone());
    let programs = local_ranks.programs();
    on_thread(move || {
        programs.into_iter().try_for_each(|index| {
            executable::check_runnable(&spec.programs[index], environments.of_program(index))
        })
    })
    .await
}

async fn on_thread<T: Send + 'static>(
    step: impl FnOnce() -> Result<T, HostError> + Send + 'static,
) -> Result<T, HostError> {
    let result = threads::on_thread("prepare", step).await;
    result.map_err(|error| HostError::system("start a thread", error))?
}
