@id("assistant-may-use-files")
permit (principal == Agent::"assistant", action in Action::"call", resource == Upstream::"files");

@id("one-folder")
@reason("only absolute paths under /srv/docs may be used")
forbid (principal, action in Action::"call", resource == Upstream::"files")
unless { context.checks.path && context.checks.paths && context.checks.source && context.checks.destination };
