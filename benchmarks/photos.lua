-- For wrk: posts photos in turn, and counts the replies whose top label is the expected one.
-- Run it with one connection for each thread, so that a reply always belongs to the thread's last request.
-- The arguments: a folder of files named 1 to N, each a line with the label and then a whole request; N; the
-- number of threads; and the pattern that finds a reply's label.

local threads = {}

function setup(thread)
  table.insert(threads, thread)
  thread:set("id", #threads)
end

function init(args)
  photos, turn, right, wrong, pattern = {}, 0, 0, 0, args[4]
  -- Load only this thread's photos. wrk counts replies that arrive while later threads load, but not that time.
  local count = tonumber(args[2])
  for number = (id - 1) % count + 1, count, tonumber(args[3]) do
    local file = io.open(args[1] .. "/" .. number, "rb")
    local label = file:read("*l"):sub(1, -2)
    table.insert(photos, { label = label, post = file:read("*a") })
    file:close()
  end
end

function request()
  turn = turn % #photos + 1
  return photos[turn].post
end

function response(status, _, body)
  if status == 200 and (pattern == "" or body:match(pattern) == photos[turn].label) then
    right = right + 1
  else
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local right, wrong = 0, 0
  for _, thread in ipairs(threads) do
    right, wrong = right + thread:get("right"), wrong + thread:get("wrong")
  end
  local rate = right / summary.duration * 1e6
  print(rate, wrong, latency:percentile(50) / 1000, latency:percentile(99) / 1000)
end
