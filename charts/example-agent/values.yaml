image: billing-agent:1.0
replicas: 1

aegis:
  role: sidecar
  secrets: [billing-gateway]  # with the key pay.token
  config: |
    default_agent = "billing"  # only this pod can reach `listen`

    [agents.billing]

    [upstreams.pay]
    url = "https://pay.internal"
    token_file = "pay.token"
    tools.refund = { route = "POST /refunds", input = { amount = "decimal" } }
  policies:
    payments.cedar: |
      @id("small-refunds")
      permit (principal, action == Action::"pay.refund", resource)
      when { context.input.amount.lessThanOrEqual(decimal("500.0")) };
