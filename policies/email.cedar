@id("finance-may-contact-customers")
permit (principal in Group::"finance", action in Action::"call", resource)
when { resource in [Upstream::"crm", Upstream::"mail"] };

@id("customers-as-handles") @sanitize
@reason("the agent gets handles in place of personal data")
forbid (principal, action == Action::"receive", resource == Upstream::"crm");

@id("customers-are-scanned") @reason("what cannot be scanned could hold personal data")
forbid (principal, action == Action::"receive", resource == Upstream::"crm")
when { context.unscanned };

// Everywhere else, a handle stays a handle.
@id("mail-goes-to-the-real-address")
permit (principal, action == Action::"reveal", resource == Upstream::"mail")
when { context.kind == "email" && context.path == "/to" };

@id("one-recipient") @reason("a mail goes to exactly one address")
forbid (principal, action == Action::"mail.send", resource)
unless { context.checks.one_recipient };

@id("no-credentials-by-mail") @reason("card numbers, social security numbers and secrets are not mailed")
forbid (principal, action == Action::"mail.send", resource)
when { context.dlp.containsAny(["card", "ssn", "secret"]) };
