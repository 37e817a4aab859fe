@id("billing-may-work")
permit (principal == Agent::"billing", action in [Action::"call", Action::"read", Action::"write"], resource);

@id("no-refunds-after-untrusted-input") @reason("this session has read untrusted text")
forbid (principal, action == Action::"tools.refund", resource)
when { context.labels.contains("untrusted") };

@id("large-refunds") @approval @reason("refunds over 500 need a person's approval")
forbid (principal, action == Action::"tools.refund", resource)
when { context.input.amount.greaterThan(decimal("500.0")) };

@id("customers-as-handles") @sanitize
forbid (principal, action == Action::"receive", resource == Upstream::"tools");

@id("mail-goes-to-the-real-address")
permit (principal, action == Action::"reveal", resource == Upstream::"tools")
when { context.tool == "send_mail" && context.path == "/to" };
