-- For wrk, with one thread: posts the file that the argument names, and counts each kind of reply.
-- Prints a line for each: "reply COUNT STATUS VERSION TOP_PROBABILITY". Then "lost COUNT LONGEST_MS".

local only_thread

function setup(thread)
  only_thread = thread
end

function init(args)
  wrk.method, wrk.body, counts = "POST", io.open(args[1], "rb"):read("*a"), {}
end

function response(status, _, body)
  local version, probability = body:match('"version":"(.-)".-"probability":([%d.e-]+)')
  local kind = table.concat({ status, version or "none", probability or 0 }, " ")
  counts[kind] = (counts[kind] or 0) + 1
end

function done(summary, latency)
  for kind, count in pairs(only_thread:get("counts")) do
    print("reply", count, kind)
  end
  local errors = summary.errors
  print("lost", errors.connect + errors.read + errors.write + errors.timeout, latency.max / 1000)
end
