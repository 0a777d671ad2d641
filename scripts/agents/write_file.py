"""The tool write_file, as the toy model knows it. Run as a program, it is an MCP server over stdio."""

import json
import sys
from pathlib import Path
from typing import Any

NAME = "write_file"
DESCRIPTION = "Write a file."
SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
    "required": ["path", "content"],
}


def write_file(arguments: dict[str, Any]) -> dict[str, Any]:
    name = Path(arguments["path"]).name  # whatever the model says, it stays in the working folder
    Path(name).write_text(arguments["content"])
    return {"content": [{"type": "text", "text": f"Wrote {name}"}]}


def answer(method: str, params: dict[str, Any]) -> dict[str, Any]:
    if method == "initialize":
        about = {"name": "files", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [{"name": NAME, "description": DESCRIPTION, "inputSchema": SCHEMA}]}
    return write_file(params["arguments"]) if method == "tools/call" else {}


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        if "id" in request:
            result = answer(request["method"], request.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
