-- Values are sealed by the gateway. Times are microseconds since 1970.
create table aegis_entries (
    key text collate "C" primary key,
    value bytea,
    counter bigint,
    revision bigint not null,
    expires bigint
);
create index on aegis_entries (expires) where expires is not null;

-- Each recent commit, so that one whose answer was lost can be asked about.
create table aegis_operations (
    id bigint primary key,
    applied boolean not null,
    at timestamptz not null default now()
);

create table aegis_editions (
    topic integer primary key,
    edition bigint not null
);

create table aegis_fleet (
    one boolean primary key default true check (one),
    origin text not null,
    keys text not null,
    is_ready boolean not null
);

create sequence aegis_log_numbers;
create table aegis_logs (
    number bigint primary key,
    -- Sealed, so that only a gateway can have said it.
    about bytea not null,
    seen bigint not null,
    -- The last checkpoint that a hub has checked.
    witnessed text
);

create function aegis_now() returns bigint language sql as
    'select (extract(epoch from clock_timestamp()) * 1000000)::bigint';

-- Gives whether the conditions held. `expected` is a revision, 0 for an absent entry, or null for any.
-- A change without a value or an amount deletes. The keys are in order, so commits seldom deadlock.
create function aegis_commit(
    operation bigint, now bigint, keys text[], expected bigint[], vals bytea[],
    amounts bigint[], limits bigint[], ends bigint[], topics integer[]
) returns boolean language plpgsql as $$
declare
    c record;
    current bigint;
begin
    if current_setting('synchronous_commit') = 'off' then
        perform set_config('synchronous_commit', 'on', true);
    end if;
    for c in select * from unnest(keys, expected) as t(key, revision) where t.revision is not null loop
        select case when e.expires <= now then 0 else e.revision end into current
            from aegis_entries e where e.key = c.key for update;
        if coalesce(current, 0) <> c.revision then
            return false;
        end if;
    end loop;
    insert into aegis_operations values (operation, true);
    for c in select * from unnest(keys, expected, vals, amounts, limits, ends)
            as t(key, revision, value, amount, most, expires) loop
        if c.value is not null then
            insert into aegis_entries as e values (c.key, c.value, null, operation, c.expires)
                on conflict (key) do update
                set value = excluded.value, counter = null, revision = operation, expires = c.expires
                where c.revision is distinct from 0 or e.expires <= now or e.revision = operation;
            if not found then
                raise sqlstate 'AE001' using message = 'another commit made the entry first';
            end if;
        elsif c.amount is not null then
            insert into aegis_entries as e values (c.key, null, 0, operation, c.expires)
                on conflict (key) do update set value = null, counter = 0, expires = c.expires
                where e.expires <= now;
            update aegis_entries e set counter = e.counter + c.amount, revision = operation
                where e.key = c.key and e.counter + c.amount between 0 and c.most;
            if not found then
                raise sqlstate 'AE002' using message = 'a counter would pass its limit';
            end if;
        else
            delete from aegis_entries e where e.key = c.key;
        end if;
    end loop;
    if cardinality(topics) > 0 then
        insert into aegis_editions select unnest(topics), operation
            on conflict (topic) do update set edition = operation;
    end if;
    return true;
end $$;

create function aegis_release(alone bigint[], beside bigint[]) returns void language sql as $$
    select pg_advisory_unlock(id) from unnest(alone) id;
    select pg_advisory_unlock_shared(id) from unnest(beside) id;
$$;

-- Takes all of the locks or, unless it `waits`, none.
create function aegis_take(alone bigint[], beside bigint[], waits boolean) returns boolean
language plpgsql as $$
begin
    for i in 1..cardinality(beside) loop
        if waits then
            perform pg_advisory_lock_shared(beside[i]);
        elsif not pg_try_advisory_lock_shared(beside[i]) then
            perform aegis_release('{}', beside[1:i - 1]);
            return false;
        end if;
    end loop;
    for i in 1..cardinality(alone) loop
        if waits then
            perform pg_advisory_lock(alone[i]);
        elsif not pg_try_advisory_lock(alone[i]) then
            perform aegis_release(alone[1:i - 1], beside);
            return false;
        end if;
    end loop;
    return true;
end $$;
