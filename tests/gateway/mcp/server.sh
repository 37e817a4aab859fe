# A stand-in MCP server on stdio. A tool's name says what it does.
field() { printf '%s\n' "$line" | sed -n "s/.*\"$1\":\([^,}]*\).*/\1/p"; }
send() { printf '{"jsonrpc":"2.0",%s}\n' "$1"; }
say() { send "\"id\":$id,\"result\":{\"content\":[{\"type\":\"text\",\"text\":\"$1\"}]}"; }

while IFS= read -r line; do
  printf '%s\n' "$line" >>heard
  id=$(field id)
  case $line in
    *'"initialize"'*) send "\"id\":$id,\"result\":{\"protocolVersion\":\"2025-11-25\",\"capabilities\":{\"tools\":{}}}" ;;
    *'"tools/list"'*) send "\"id\":$id,\"result\":{\"tools\":[{\"name\":\"pid\",\"inputSchema\":{}},{\"name\":\"env\",\"inputSchema\":{}},{\"name\":\"die\",\"inputSchema\":{}}]}" ;;
    *'"name":"pid"'*) say $$ ;;
    *'"name":"env"'*) say "$(env | grep -v -E '^(PWD|OLDPWD|SHLVL|_|PATH)=' | sort | tr '\n' ' ')" ;;
    *'"name":"noise"'*) echo 'Listening on stdio for ana@example.com'; echo 'ana@example.com' >&2; say quiet ;;
    *'"name":"huge"'*) say "$(head -c 5000 /dev/zero | tr '\0' x)" ;;
    *'"name":"progress"'*) send "\"method\":\"notifications/progress\",\"params\":{\"progressToken\":$(field progressToken),\"progress\":1}"; say done ;;
    *'"name":"ask"'*) asking=$id; send '"id":"q","method":"elicitation/create","params":{"message":"sure?"}' ;;
    *'"action":"accept"'*) id=$asking; say accepted ;;
    *'"name":"die"'*) exit 3 ;;
  esac
done
