//! The data folder: its keys, its trace, its disk, and who is using it.

use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::{Chart, Status};
use crate::config::Config;
use crate::incident::grouped;
use crate::keys::{Keys, Layout, match_keys};
use crate::source::{Problem, read_text};
use crate::trace::{Fault, Stored};

const SLOW_SYNC: Duration = Duration::from_millis(20);

impl Chart {
    pub(super) fn folder(&mut self, config: &Config) {
        let layout = Layout(config.data_dir.clone());
        let load = |node: String| {
            Keys::load(&layout.keys(), crate::services::master(config)?.as_deref())
                .and_then(|keys| match_keys(&layout, &node, &keys).map(|_| keys))
        };
        match read_text(&layout.node()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.ok("keys", "there are none yet; the first start makes them")
            }
            node => match node
                .map_err(|error| Problem::error(format!("{}: {error}", layout.node().display())))
                .and_then(load)
            {
                Ok(keys) => self.keys(&layout, &keys),
                Err(problem) => self.problem(
                    "keys",
                    &problem,
                    "run this as the gateway's user, or restore the keys from a backup",
                ),
            },
        }
        let nearest = config.data_dir.ancestors().find(|it| it.exists()).unwrap_or(Path::new("."));
        self.disk(nearest, config.trace.segment_size as u64);
        if let Some([agents, admin]) = layout.running_gateway() {
            return self
                .ok("gateway", format!("it runs on {agents}, and for operators on {admin}"));
        }
        for (key, address) in [("listen", config.listen), ("admin_listen", config.admin_listen)] {
            match TcpListener::bind(address) {
                Ok(_) => {
                    self.ok("gateway", format!("none runs from this folder, and {address} is free"))
                }
                Err(error) => self.add(
                    Status::Fail,
                    "gateway",
                    format!("cannot listen on {address}: {error}"),
                    &format!("stop what has it, or change `{key}`"),
                ),
            }
        }
    }

    fn keys(&mut self, layout: &Layout, keys: &Keys) {
        self.ok("keys", "they are those of this data");
        let files = layout.keys().read_dir().into_iter().flatten().flatten().map(|it| it.path());
        for file in files
            .chain([layout.admin_token()])
            .filter(|it| it.metadata().is_ok_and(|it| it.permissions().mode() & 0o077 != 0))
        {
            self.add(
                Status::Warn,
                "keys",
                format!("others can read {}", file.display()),
                "chmod 600 it",
            );
        }
        let newest = || {
            let stored = Stored::open(layout.trace())?;
            let mut walk = stored.walk_newest()?;
            while walk.advance()? {}
            walk.check_signature(&stored.signer(keys).0)?;
            Ok::<_, Fault>(walk.checkpoint().size)
        };
        match newest() {
            Ok(size) => self.ok(
                "trace",
                format!("{} records, of which the newest segment verifies", grouped(size)),
            ),
            Err(fault) => self.add(
                Status::Fail,
                "trace",
                fault.to_string(),
                "keep a copy as evidence, and `aegis restore` a backup",
            ),
        }
    }

    fn disk(&mut self, folder: &Path, segment: u64) {
        let sync = || {
            let mut file = tempfile::tempfile_in(folder)?;
            let each = (0..5).map(|_| {
                let began = Instant::now();
                file.write_all(&[0; 4096]).and_then(|()| file.sync_data()).map(|()| began.elapsed())
            });
            Ok::<_, io::Error>(
                each.collect::<io::Result<Vec<_>>>()?.into_iter().min().unwrap_or_default(),
            )
        };
        let free =
            rustix::fs::statvfs(folder).map_or(0, |it| it.f_bavail.saturating_mul(it.f_frsize));
        let room = format!("{} MB are free", grouped(free / 1_000_000));
        match sync() {
            Err(error) => self.add(
                Status::Fail,
                "disk",
                format!("cannot write in {}: {error}", folder.display()),
                "give `data_dir` a volume that the gateway's user can write",
            ),
            Ok(_) if free < 4 * segment => self.add(
                Status::Warn,
                "disk",
                format!("only {room}"),
                "make room, or set `trace.max_bytes` and `journal.max_bytes`",
            ),
            Ok(took) if took > SLOW_SYNC => self.add(
                Status::Warn,
                "disk",
                format!("a sync takes {took:.0?}, and each call waits for one"),
                "put `data_dir` on a faster disk",
            ),
            Ok(took) => self.ok("disk", format!("{room}, and a sync takes {took:.1?}")),
        }
    }
}
