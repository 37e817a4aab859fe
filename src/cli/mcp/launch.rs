//! Finding the gateway of a config, and starting one if none runs.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::keys::Layout;
use crate::source::Problem;

const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Launcher {
    pub config: PathBuf,
    pub layout: Layout,
    pub idle: String,
}

impl Launcher {
    /// Several fronts may each start a gateway at once. One gets the data folder's lock, and the
    /// others exit.
    pub async fn gateway(&self) -> Result<SocketAddr, Problem> {
        let failed =
            |error: std::io::Error| Problem::error(format!("cannot start the gateway: {error}"));
        let (deadline, mut started) = (Instant::now() + PATIENCE, None);
        loop {
            if let Some(address) = self.running().await {
                return Ok(address);
            }
            let (child, log, from) = match &mut started {
                Some(started) => started,
                None => started.insert(self.start().map_err(failed)?),
            };
            let exited = child.try_wait().map_err(failed)?.is_some();
            if exited || Instant::now() > deadline {
                let said = std::fs::read(&log).map_err(failed)?.split_off(*from);
                let said = String::from_utf8_lossy(&said);
                if !said.contains("in use by another gateway") || Instant::now() > deadline {
                    return Err(Problem::error(format!(
                        "the gateway did not start; {} says:\n{}",
                        log.display(),
                        said.trim()
                    )));
                }
                // The gateway that has the folder is either starting or stopping.
                tokio::time::sleep(PAUSE * 10).await;
                started = None;
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn running(&self) -> Option<SocketAddr> {
        let [address, _] = self.layout.running_gateway()?;
        TcpStream::connect(address).await.ok().map(|_| address)
    }

    /// Gives the process, its log, and where in the log it starts.
    fn start(&self) -> std::io::Result<(tokio::process::Child, PathBuf, usize)> {
        let (path, log) = self.layout.open_log()?;
        let from = log.metadata()?.len() as usize;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--exit-when-idle", &self.idle, "--config"]).arg(&self.config);
        // In a group of its own, it outlives a client that kills this front's group.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        Ok((tokio::process::Command::from(command).spawn()?, path, from))
    }

    /// Holds a connection open for ever, since a gateway without any is idle.
    pub async fn keep_awake(&self) {
        loop {
            if let Some(address) = self.running().await
                && let Ok(mut connection) = TcpStream::connect(address).await
            {
                let _ = connection.read(&mut [0]).await;
            }
            tokio::time::sleep(PAUSE * 5).await;
        }
    }
}

/// Names the launch of the client that started us: its process id, and when that started.
pub(super) fn launch_name() -> String {
    let parent = std::os::unix::process::parent_id();
    let linux = || {
        let stat = std::fs::read_to_string(format!("/proc/{parent}/stat")).ok()?;
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Some(format!("{}-{}", boot.trim(), stat.rsplit_once(") ")?.1.split(' ').nth(19)?))
    };
    let elsewhere = || {
        Some(hex::encode(
            Command::new("/bin/ps")
                .args(["-o", "lstart=", "-p", &parent.to_string()])
                .output()
                .ok()?
                .stdout,
        ))
    };
    format!("launch-{parent}-{}", linux().or_else(elsewhere).unwrap_or_default())
}
