@id("agents-may-remember")
permit (principal, action in [Action::"read", Action::"write", Action::"delete"], resource == Memory::"profile");

@id("agents-may-use-the-store")
permit (principal, action in [Action::"read", Action::"write", Action::"delete"], resource in Upstream::"vectors");

@id("no-pii-in-memory") @sanitize
@reason("personal data and secrets are kept out of memory")
forbid (principal, action == Action::"write", resource)
unless { context.dlp.isEmpty() };

@id("no-secrets-in-replies") @sanitize("secret")
@reason("secrets are kept from the agent")
forbid (principal, action == Action::"receive", resource)
when { context.dlp.contains("secret") };
