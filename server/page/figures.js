// The figures at the top of the page.

const POLL_MILLISECONDS = 1000;
// Ray's gateway waits up to 10 seconds for its replicas.
const POLL_TIMEOUT_MILLISECONDS = 12000;

const sum = values => values.reduce((total, value) => total + value, 0);

// Returns the function to call with the number of tokens in each chunk of a reply.
function timeReply() {
  const began = performance.now();
  let firstAt = null;
  let laterTokens = 0;
  show("first-token", "-");
  show("speed", "-");
  return tokens => {
    const now = performance.now();
    if (firstAt === null) {
      firstAt = now;
      show("first-token", `${Math.round(now - began)} ms`);
    } else {
      laterTokens += tokens;
      show("speed", `${(1000 * laterTokens / Math.max(now - firstAt, 1)).toFixed(1)} tokens/s`);
    }
  };
}

async function readMetrics() {
  const response = await call("metrics", {signal: AbortSignal.timeout(POLL_TIMEOUT_MILLISECONDS)});
  const lines = (await response.text()).split("\n");
  // A metric has a line for each model, or on Ray for each replica.
  const values = name => lines
    .filter(line => line.split(/[{ ]/, 1)[0] === name)
    .map(line => Number(line.slice(line.lastIndexOf(" "))));
  return {
    at: performance.now(),
    processes: values("process_start_time_seconds").sort().join(),
    tokens: sum(values("enginebox_generation_tokens_total")),
    running: sum(values("enginebox_requests_running")),
    waiting: sum(values("enginebox_requests_waiting")),
    fullestCache: Math.max(0, ...values("enginebox_kv_cache_usage_ratio")),
  };
}

// `onNewServer` is called when a server first answers, and again after each restart or outage.
async function watchServer(onNewServer, earlier = null) {
  const latest = await readMetrics().catch(() => null);
  element("offline").hidden = latest !== null;
  element("kv-meter").value = latest?.fullestCache ?? 0;
  if (!latest) {
    for (const id of ["throughput", "load", "kv"]) show(id, "-");
  } else {
    show("load", `${latest.running} / ${latest.waiting}`);
    show("kv", `${(100 * latest.fullestCache).toFixed(1)}%`);
    if (latest.processes === earlier?.processes) {
      show("throughput", `${Math.round(1000 * (latest.tokens - earlier.tokens) / (latest.at - earlier.at))} tokens/s`);
    } else {
      onNewServer();
    }
  }
  setTimeout(watchServer, POLL_MILLISECONDS, onNewServer, latest);
}
