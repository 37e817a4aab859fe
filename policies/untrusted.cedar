@id("agents-may-search")
permit (principal, action in Action::"call", resource == Upstream::"search");

@id("agents-may-keep-findings")
permit (principal, action in [Action::"read", Action::"write", Action::"delete"], resource == Memory::"findings");

// The label also reaches whoever reads what that session wrote. Have agents name their sessions,
// or one search marks an agent until `aegis session reset`.
@id("after-untrusted-input") @approval
@reason("this session has read untrusted text, so a person must approve what it does")
forbid (principal, action in Action::"call", resource)
when { context.labels.contains("untrusted") }
unless { resource == Upstream::"search" && context.tool like "GET *" };
