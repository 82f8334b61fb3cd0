-- For wrk: posts photos in turn, and counts the replies whose top label is the expected one.
-- Run it with one connection for each thread, so that a reply always belongs to the thread's last request.
-- The arguments: a folder of files named 1 to N, each a line with the label and then a whole request; N; the
-- number of threads; the pattern that finds a reply's label; and the Unix times between which right replies count.
-- wrk's own clock would inflate the rate, as it starts only once the last thread has.

local ffi = require("ffi")
ffi.cdef("typedef struct { long seconds, nanoseconds; } timespec; int clock_gettime(int, timespec *);")

local FEWEST_PHOTOS = 4 -- with one photo for each thread, the quickest photos would be posted most often
local threads, clock = {}, ffi.new("timespec")

local function now()
  ffi.C.clock_gettime(0, clock)
  return tonumber(clock.seconds) + tonumber(clock.nanoseconds) / 1e9
end

function setup(thread)
  table.insert(threads, thread)
  thread:set("id", #threads)
end

function init(args)
  photos, turn, right, wrong, pattern = {}, 0, 0, 0, args[4]
  opens, closes = tonumber(args[5]), tonumber(args[6])
  local count = tonumber(args[2])
  local share = math.max(FEWEST_PHOTOS, math.ceil(count / tonumber(args[3])))
  for number = (id - 1) * share, id * share - 1 do
    local file = io.open(args[1] .. "/" .. number % count + 1, "rb")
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
    local time = now()
    right = right + (opens <= time and time < closes and 1 or 0)
  else
    wrong = wrong + 1
  end
end

function done(_, latency)
  local right, wrong = 0, 0
  for _, thread in ipairs(threads) do
    right, wrong = right + thread:get("right"), wrong + thread:get("wrong")
  end
  local rate = right / (threads[1]:get("closes") - threads[1]:get("opens"))
  print(rate, wrong, latency:percentile(50) / 1000, latency:percentile(99) / 1000)
end
