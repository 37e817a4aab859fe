//! `aegis serve` and `aegis hub`.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::{ConfigFile, Failure};
use crate::clock::parse_duration;
use crate::config::Config;
use crate::server::Server;
use crate::source::Problem;
use crate::telemetry;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    config: ConfigFile,
    /// Stop once no agent has had a connection for this long, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    exit_when_idle: Option<Duration>,
}

pub(super) fn run(Arguments { config, exit_when_idle }: &Arguments) -> Result<(), Failure> {
    serve(config.load()?, *exit_when_idle)
}

pub(super) fn hub(file: &ConfigFile) -> Result<(), Failure> {
    let config = file.load()?;
    if config.postgres.is_none() || config.objects.trace.is_none() {
        let problem = Problem::error("a hub needs [postgres] and `object_store.trace`");
        return Err(problem.help("give it the config of the fleet's gateways").into());
    }
    serve(Config { is_hub: true, ..config }, None)
}

fn serve(config: Config, exit_when_idle: Option<Duration>) -> Result<(), Failure> {
    telemetry::start_logs(config.log.level);
    // The usual soft limit of 1,024 open files is far below `max_connections`.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    // Signals are caught from before the gateway says that it is listening.
    let failed = |error| Problem::error(format!("cannot listen for signals: {error}"));
    let runtime = Server::runtime()?;
    let listen = |kind| runtime.block_on(async { signal(kind) }).map_err(failed);
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    // Under a limit on file size, a write should fail like any other and not end the process.
    let _ignored = listen(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
    let mut stop = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };

    let server = Server::start(config, runtime).map_err(Failure::Problems)?;
    server.runtime.block_on(async {
        tokio::select! {
            () = stop() => {}
            () = server.idle_for(exit_when_idle.unwrap_or_default()), if exit_when_idle.is_some() => {}
        }
    });
    server.stop(stop());
    Ok(())
}
