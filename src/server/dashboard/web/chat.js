// A conversation through /v1/chat/completions. The user plays the tools: after calls, each message is one's result.
import { byId, call, element, reporting } from "./common.js";

let messages = [];
let unanswered = []; // tool calls
let abort = null; // of the reply that is being written

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}

function addTurn(role, ...children) {
  const turn = element("div", { className: `turn ${role}` }, element("small", {}, role), ...children);
  return byId("transcript").appendChild(turn);
}

// Shows a reply while it streams, and gathers it in `reply`.
async function receive(response, reply) {
  const thought = element("details", { className: "reasoning", open: true, hidden: true });
  thought.append(element("summary", {}, "Reasoning"));
  const text = element("div", { className: "text", hidden: true });
  const turn = addTurn("assistant", thought, text);
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    const { delta, finish_reason, stop_reason } = chunk.choices[0];
    for (const [part, place] of [["reasoning_content", thought], ["content", text]]) {
      if (!delta[part]) continue;
      reply[part] += delta[part];
      place.append(delta[part]);
      place.hidden = false;
    }
    for (const { index, id, function: piece } of delta.tool_calls ?? []) {
      if (id) {
        reply.tool_calls[index] = { id, type: "function", function: { name: piece.name, arguments: "" } };
        turn.append(element("pre", { className: "call" }, `${piece.name} `));
      }
      reply.tool_calls[index].function.arguments += piece.arguments;
      turn.lastChild.append(piece.arguments);
    }
    if (finish_reason === "length") turn.append(element("small", {}, `Cut off: ${stop_reason ?? "no tokens left"}`));
  }
}

function showState() {
  byId("send").disabled = byId("clear").disabled = Boolean(abort);
  byId("stop").disabled = !abort;
  byId("message").placeholder = unanswered.length ? `The result of ${unanswered[0].function.name}` : "A message";
}

async function askModel(tools) {
  const reply = { role: "assistant", content: "", reasoning_content: "", tool_calls: [] };
  const body = { model: byId("model").value, messages, tools, stream: true, enable_thinking: byId("think").checked };
  abort = new AbortController();
  showState();
  try {
    const response = await call("v1/chat/completions", body, abort.signal);
    messages.push(reply);
    await receive(response, reply);
  } finally {
    unanswered = [...reply.tool_calls];
    abort = null;
    showState();
  }
}

byId("composer").onsubmit = reporting(async (event) => {
  event.preventDefault();
  const tools = byId("use-tools").checked ? JSON.parse(byId("tools").value) : undefined;
  const content = byId("message").value;
  const answered = unanswered.shift();
  messages.push(answered ? { role: "tool", tool_call_id: answered.id, content } : { role: "user", content });
  addTurn(messages.at(-1).role, element("div", {}, content));
  byId("message").value = "";
  if (unanswered.length) showState();
  else await askModel(tools);
});

byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("send").click();
};

byId("stop").onclick = () => abort.abort();
byId("use-tools").onchange = (event) => (byId("tools").hidden = !event.target.checked);

byId("clear").onclick = () => {
  messages = [];
  unanswered = [];
  byId("transcript").replaceChildren();
  showState();
};

showState();
