@id("agents-may-use-files")
permit (principal, action in [Action::"files.list_directory", Action::"files.read_text_file", Action::"files.write_file"], resource);

// A check resolves `..`, and cannot see links. Give the server only this folder, too.
@id("workspace-only") @reason("only files in /srv/workspace")
forbid (principal, action in Action::"call", resource == Upstream::"files")
unless { context.checks.in_workspace };

@id("no-private-files") @reason("hidden files and keys are not for agents")
forbid (principal, action in Action::"call", resource == Upstream::"files")
when { context.checks.is_private };

@id("writes-outside-drafts") @approval
@reason("a write outside /srv/workspace/drafts needs a person's approval")
forbid (principal, action == Action::"files.write_file", resource)
unless { context.checks.in_drafts };
