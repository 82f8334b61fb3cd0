-- For wrk: posts photos in turn, and counts the replies whose top label is the expected one.
-- Run it with one connection for each thread, so that a reply always belongs to the thread's last request.
-- The argument is a file of lines "path<TAB>label".

local threads = {}

function setup(thread)
  table.insert(threads, thread)
  thread:set("turn", #threads * 7)
end

function init(args)
  photos, right, wrong = {}, 0, 0
  for line in io.lines(args[1]) do
    local path, label = line:match("(.*)\t(.*)")
    local file = io.open(path, "rb")
    local post = wrk.format("POST", nil, { ["Content-Type"] = "image/jpeg" }, file:read("*a"))
    file:close()
    table.insert(photos, { post = post, label = label })
  end
end

function request()
  turn = turn % #photos + 1
  return photos[turn].post
end

function response(status, _, body)
  if status == 200 and body:match('"label":%s*"(.-)"') == photos[turn].label then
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
