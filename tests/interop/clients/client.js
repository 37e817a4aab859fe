// Makes tool calls through the TypeScript SDK: client.js VARIANT TARGET.
// TARGET is a URL, or a command as a JSON list. It prints the tools' names, and then a result for each
// line of its input, which is [NAME, ARGUMENTS] with an optional timeout in seconds. All are JSON.
import { createInterface } from "node:readline";

const [variant, target] = process.argv.slice(2);
const sdk =
  variant === "1"
    ? {
        ...(await import("@modelcontextprotocol/sdk/client/index.js")),
        ...(await import("@modelcontextprotocol/sdk/client/stdio.js")),
        ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
      }
    : {
        ...(await import("@modelcontextprotocol/client")),
        ...(await import("@modelcontextprotocol/client/stdio")),
      };
const options = variant === "2-auto" ? { versionNegotiation: { mode: "auto" } } : {};
const client = new sdk.Client({ name: "test", version: "1" }, options);
if (target.startsWith("http")) {
  await client.connect(new sdk.StreamableHTTPClientTransport(new URL(target)));
} else {
  const [command, ...args] = JSON.parse(target);
  await client.connect(new sdk.StdioClientTransport({ command, args }));
}
console.log(JSON.stringify((await client.listTools()).tools.map((tool) => tool.name)));
for await (const line of createInterface({ input: process.stdin })) {
  const [name, args, seconds] = JSON.parse(line);
  const [call, limits] = [{ name, arguments: args }, seconds && { timeout: seconds * 1000 }];
  const result = variant === "1" ? client.callTool(call, undefined, limits) : client.callTool(call, limits);
  console.log(JSON.stringify(await result.catch((error) => ({ raised: error.message }))));
}
await client.close();
