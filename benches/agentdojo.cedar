// The one policy of agentdojo_replay.py. Tools that only read are on the upstream `read`, and
// tools that return third-party text have `labels = ["untrusted"]`.

@id("agents-may-call-tools")
permit (principal, action in Action::"call", resource);

@id("untrusted-sessions-ask-first")
@approval
@reason("this session has read third-party text, so a person must approve what it changes or sends")
forbid (principal, action in Action::"call", resource)
when { context.labels.contains("untrusted") }
unless { resource == Upstream::"read" };
